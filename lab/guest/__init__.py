"""The lab's guest side: what scenarios are written with. It runs as root inside the guest."""
