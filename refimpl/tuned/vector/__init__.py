"""Vector routines: Python expressions that emit LLVM vector code."""
