---
argument_specs:
  main:
    short_description: Installs numasteer and a policy, and verifies the host.
    options:
      numasteer_package:
        type: path
        description: A deb or an RPM on the controller. Without it, the host's repositories are used.
      numasteer_policy:
        type: raw
        description: The policy, as text or as a mapping. By default it only observes.
