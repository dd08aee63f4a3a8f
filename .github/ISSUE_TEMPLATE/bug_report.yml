name: Bug report
description: A wrong result, an error, a crash, or something slow
labels: [bug]
body:
  - type: textarea
    id: what
    attributes:
      label: What happened, and what did you expect?
      description: Include the whole error message, if there was one.
    validations:
      required: true
  - type: textarea
    id: code
    attributes:
      label: The shortest code or command that shows it
      description: If `metalrnn fuzz` found it, paste the case file that it wrote.
      render: text
  - type: textarea
    id: doctor
    attributes:
      label: The output of `metalrnn doctor`
      description: It takes a minute or two, and lists your system, devices and package versions.
      render: text
    validations:
      required: true
  - type: textarea
    id: bench
    attributes:
      label: The output of `metalrnn bench`
      description: For a report about speed. Add `--device NAME` for the device that was slow.
      render: text
