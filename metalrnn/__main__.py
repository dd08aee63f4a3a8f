from metalrnn._tools.cli import main

if __name__ == "__main__":
    main(prog_name="metalrnn")
