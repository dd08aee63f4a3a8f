"""What Metal forbids and C++ for OpenCL allows, found in clang's syntax tree.

There `device` and `constant` read as __global, `threadgroup` as __local, and a pointer that names
no address space as __generic.
"""

import math
import re
from collections import Counter, defaultdict

from tests.shaders.msl_lint.front_end import STRING

_GRID_POSITIONS = {
    *("thread_position_in_grid", "thread_position_in_threadgroup", "threadgroup_position_in_grid"),
    *("threads_per_grid", "threads_per_threadgroup", "threadgroups_per_grid"),
}
_SCALAR_POSITIONS = {
    *("thread_index_in_threadgroup", "thread_index_in_simdgroup", "threads_per_simdgroup"),
    *("simdgroup_index_in_threadgroup", "simdgroups_per_threadgroup"),
}
_POSITIONS = _GRID_POSITIONS | _SCALAR_POSITIONS
_ATTRIBUTES = _POSITIONS | {
    *("kernel", "buffer", "host_name", "max_total_threads_per_threadgroup", "threadgroup_variable"),
}
_BAD_ATTRIBUTES = {
    "misplaced": "function attributes go before `kernel`, not after it or after the parameters",
    "__local": "metalcompute cannot size a [[threadgroup(n)]] argument",
    "function_constant": "metalcompute cannot set function constants",
}
_BAD_NODES = {
    "LambdaExpr": "lambdas need MSL 3.2",
    "GotoStmt": "goto is not in MSL",
    "CXXNewExpr": "new is not in MSL",
    "CXXDeleteExpr": "delete is not in MSL",
    "CXXNoexceptExpr": "the noexcept operator is not in MSL",
}
_RESERVED = r"\b(vertex|fragment|quad|double|long\s+long|register|thread_local)\b"
_FUNCTIONS = {"FunctionDecl", "CXXMethodDecl", "CXXConstructorDecl", "CXXConversionDecl"}
_WRITTEN_TYPES = {
    *("CStyleCastExpr", "CXXReinterpretCastExpr", "CXXStaticCastExpr", "CXXConstCastExpr"),
    *("VarDecl", "ParmVarDecl", "FieldDecl", "TypedefDecl", "TypeAliasDecl"),
}
_POSITION_TYPE = r"(?:uint|ushort|unsigned int|unsigned short)([23]?)(?:.*vector_type\(([23])\)+)?"
_BYTES = {"char": 1, "short": 2, "half": 2, "int": 4, "float": 4, "long": 8}


def check(text, tree):
    checker = _Checker(text)
    checker.check_words()
    checker.walk(tree, None, None)
    checker.check_calls()
    return list(dict.fromkeys(checker.errors))


def _offset(node):
    return node.get("loc", {}).get("offset", node.get("range", {}).get("begin", {}).get("offset"))


def _type(node):
    names = node.get("type", {})
    return names.get("desugaredQualType", names.get("qualType", ""))


def _children(node, kind):
    return [child for child in node.get("inner", ()) if child.get("kind") == kind]


def _size(type_name):
    """Of an array of numbers or vectors. A struct counts as one byte."""
    count = math.prod(map(int, re.findall(r"\[(\d+)\]", type_name)))
    element = re.search(r"(char|short|half|int|float|long)([234]?)\b", type_name)
    if element is None:
        return count
    return count * _BYTES[element[1]] * {"": 1, "2": 2}.get(element[2], 4)


class _Checker:
    def __init__(self, text):
        self.text = text
        self.errors = []
        self.first_declaration = {}  # a function is known by the id of its first declaration
        self.kernels = set()
        self.calls = defaultdict(list)  # by function: (the id that it refers to, the node)
        self.threadgroup_bytes = Counter()  # by kernel

    def error(self, where, message):
        before = self.text[: where if isinstance(where, int) else _offset(where)]
        *_, marker = re.finditer(r'^# (\d+) "(.*)"', before, re.MULTILINE)
        line = int(marker[1]) + before.count("\n", marker.end()) - 1
        self.errors.append(f"{marker[2]}:{line}: error: {message}")

    def attributes(self, node):
        """Each attribute's name, with the value of its argument."""
        found = {}
        for annotation in _children(node, "AnnotateAttr"):
            name = re.compile(r'annotate\("([\w:]*)"').match(self.text, _offset(annotation))[1]
            found[name] = (annotation.get("inner") or [{}])[0].get("value")
        return found

    def check_words(self):
        for found in re.finditer(rf'annotate\("([\w:]*)"|{STRING}|{_RESERVED}', self.text):
            attribute, word = found.groups()
            if word:
                self.error(found.start(), f"'{word}' is reserved or unsupported in MSL")
            elif attribute is not None and attribute not in _ATTRIBUTES:
                unknown = f"unknown attribute [[{attribute}]]"
                self.error(found.start(), _BAD_ATTRIBUTES.get(attribute, unknown))

    def walk(self, node, function, parent_kind):
        kind = node.get("kind", "")
        if kind == "AnnotateAttr" or (node.get("isImplicit") and kind.endswith("Decl")):
            return
        if kind in _BAD_NODES:
            self.error(node, _BAD_NODES[kind])
            return
        if kind in _FUNCTIONS:
            function = node
            is_template = parent_kind == "FunctionTemplateDecl" and "mangledName" not in node
            self.check_function(node, is_template)
            if kind == "CXXMethodDecl" and re.search(r"\)[^()]*__generic", _type(node)):
                self.error(node, "mark the member function `thread`: MSL 4.1 makes `this` generic")
        elif _offset(node) is not None:
            if problem := self.type_problem(node, kind):
                self.error(node, problem)
            if kind == "VarDecl" and (problem := self.variable_problem(node, function)):
                self.error(node, problem)
        target = node.get("referencedDecl", {}).get("id") or node.get("referencedMemberDecl")
        if target and function:
            self.calls[self.first_declaration[function["id"]]].append((target, node))
        for child in node.get("inner", ()):
            self.walk(child, function, kind)

    def type_problem(self, node, kind):
        generic = "__generic" in _type(node)
        if kind == "CXXRecordDecl" and node.get("bases"):
            return "derived classes are not in MSL"
        if kind in _WRITTEN_TYPES and generic:
            return "a pointer or reference needs an explicit address space"
        if node.get("castKind") == "AddressSpaceConversion" and not generic:
            return "conversion between address spaces"
        if kind == "MemberExpr" and "bound member" in _type(node):
            owner = node["inner"][0]
            converted = owner.get("castKind") == "AddressSpaceConversion"
            if converted and re.search("__global|__local", _type(owner["inner"][0])):
                return "the member function is not qualified for this object's address space"
        return None

    def variable_problem(self, node, function):
        if "threadgroup_variable" in self.attributes(node):
            if function is None or "kernel" not in self.attributes(function):
                return "threadgroup variables can be declared only inside a kernel"
            self.threadgroup_bytes[function["id"]] += _size(_type(node))
            if self.threadgroup_bytes[function["id"]] > 32768:
                return "more than 32768 bytes of threadgroup memory"
        elif function is None:
            # OpenCL adds __global by itself here, so look at what was written.
            written = self.text[node["range"]["begin"]["offset"] : _offset(node)]
            if not re.search(r"__global\b", written) or "init" not in node:
                return "program-scope and static members must be `constant` and initialised"
        elif node.get("storageClass") == "static":
            return "static local variable"
        return None

    def check_function(self, node, is_template):
        name = self.first_declaration.get(node.get("previousDecl"), node["id"])
        self.first_declaration[node["id"]] = name
        if "__generic" in _type(node).partition("(")[0]:
            self.error(node, "a returned pointer or reference needs an address space")
        attributes = self.attributes(node)
        if "kernel" not in attributes:
            return
        self.kernels.add(name)
        if not _type(node).startswith("void"):
            self.error(node, "a kernel must return void")
        if not 0 < int(attributes.get("max_total_threads_per_threadgroup") or 1) <= 1024:
            self.error(node, "a threadgroup has 1 to 1024 threads")
        widths, slots = set(), set()
        for argument in _children(node, "ParmVarDecl"):
            if positions := _POSITIONS.intersection(self.attributes(argument)):
                self.check_position(argument, min(positions), widths, is_template)
            else:
                self.check_buffer(argument, slots)
        if len(widths) > 1:
            self.error(node, "grid attributes must be all scalars or all vectors of one length")

    def check_position(self, argument, position, widths, is_template):
        plain = re.sub(r"\b(const|__private)\b", "", _type(argument)).strip()
        found = re.fullmatch(_POSITION_TYPE, plain)
        width = found and (found[1] or found[2] or "1")
        if width and position in _GRID_POSITIONS:
            widths.add(width)
        elif width != "1" and not is_template:
            self.error(argument, f"wrong type for [[{position}]]")

    def check_buffer(self, argument, slots):
        type_name, slot = _type(argument), self.attributes(argument).get("buffer")
        if not re.search(r"[*&]", type_name):
            self.error(
                argument, "a by-value argument needs a built-in attribute: use `constant T&`"
            )
        elif not re.search("__global|__local", type_name):
            self.error(argument, "a kernel's pointer argument must be device or constant")
        elif type_name.count("*") > 1:
            self.error(argument, "a kernel cannot take a pointer to a pointer")
        elif slot is not None and (not 0 <= int(slot) <= 30 or slot in slots):
            self.error(argument, "a buffer index must be unique and in 0..30")
        slots.add(slot)

    def check_calls(self):
        for root in self.calls:
            seen, callers = set(), [root]
            while callers:
                for target, node in self.calls.get(callers.pop(), ()):
                    callee = self.first_declaration.get(target)
                    if callee == root:
                        self.error(node, "recursion needs MSL 2.4")
                    elif callee in self.kernels:
                        self.error(node, "a kernel cannot be called")
                    elif callee and callee not in seen:
                        seen.add(callee)
                        callers.append(callee)
