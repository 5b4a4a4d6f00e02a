name: Report from a Mac
description: Tell us what anegrad does on your Mac's Neural Engine, whether it works or not.
title: "Mac report: "
body:
  - type: markdown
    attributes:
      value: |
        The Neural Engine code has not run on a Mac, so every report helps. Build with `examples/run.sh`, and then
        run the commands below. Their output names your chip, your macOS version and paths in your temporary folder.
  - type: input
    id: machine
    attributes:
      label: Chip and macOS version
      placeholder: M4 Pro, macOS 26.3
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: Output of `build/anegrad doctor --json`
      description: If it crashes, paste what `build/anegrad doctor` printed up to that point.
      render: json
    validations:
      required: true
  - type: textarea
    id: bench
    attributes:
      label: Output of `build/anegrad bench --json`
      description: It puts each measurement beside our estimate, which lets us correct the cost model.
      render: json
  - type: textarea
    id: notes
    attributes:
      label: What else you ran, and what happened
      description: Please include any notice that a kernel fell back or moved to the CPU.
