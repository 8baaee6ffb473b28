# Short queries beside reports and backups. It names no engine: extend it, and add an `engine` section.
# A list is replaced whole, so copy `classes` and put in your own roles.
version: 1
extends: postgres-oltp
classes:
  - {name: reports, application: reports, weight: 1}
  - {name: dumps, application: pg_dump, weight: 5}
  - {name: base-backups, backend: walsender, application: pg_basebackup, weight: 5}
  - {name: upkeep, backend: autovacuum, weight: 20}
