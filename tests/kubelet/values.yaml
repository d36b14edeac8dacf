# Today's chart with the parts that run pods of their own. The licence server is a fixed report.
image: {repository: localhost/berth, tag: today}
resetJobs: {enabled: true, namespaces: [lab]}
meters:
  - server: eda
    format: flexlm
    image: localhost/busybox:test
    command: [/busybox, echo, "Users of solver:  (Total of 3 licenses issued;  Total of 2 licenses in use)"]
