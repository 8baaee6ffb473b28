# A small private cluster under the state directory, reachable only through its Unix socket.
version: 1
extends: postgres-oltp
engine:
  mode: launch
  settings:
    shared_buffers: 256MB
