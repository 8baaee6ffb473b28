# Every path here is relative, so the checkout may be anywhere.

NODES ?= 1
APPLY ?= 0
KERNEL ?= both
SYSTEM ?= debian-12
SCENARIOS ?= all
BENCH ?=
CASES ?= 10000
SEED ?= $(shell date +%s)

# The lab and the demo look for the binaries here.
export CARGO_TARGET_DIR := target

.PHONY: help build demo test fuzz lab bench lint deb dist
.NOTPARALLEL:

help:
	@echo 'make demo          run pgbench on a private cluster under numasteer; the host is not tuned'
	@echo 'make demo APPLY=1  the same with the host tuned, then what huge pages gain; it rolls back'
	@echo 'make demo NODES=2  the same in a QEMU guest with 2 (or 4) NUMA nodes'
	@echo 'make build         build numasteerd and numasteerctl in target/release'
	@echo 'make test          run the Rust tests, and the main scenarios in the guest'
	@echo 'make fuzz          run the parsers through many more damaged inputs (CASES=..., SEED=...)'
	@echo 'make lab           run every scenario on both kernels (SCENARIOS=..., KERNEL=..., SYSTEM=debian-13)'
	@echo 'make bench         run the peer benchmark into docs/benchmarks (BENCH=--fresh for all of it)'
	@echo 'make lint          run rustfmt, clippy, shellcheck, ruff and mypy'
	@echo 'make deb           build a package for this machine in target/debian'
	@echo 'make dist          build and check debs and RPMs for x86-64 and arm64 in target/dist'
	@echo 'Each installs the Debian packages that it lacks, through sudo unless you are root.'

build:
	@scripts/install-packages build
	cargo build --release --locked --workspace

demo: build
ifeq ($(NODES),1)
	@scripts/install-packages engine
	@scripts/demo $(if $(filter 1,$(APPLY)),--apply)
else
	@scripts/install-packages lab
	@lab/run --nodes '$(NODES)' --script scripts/demo-in-guest
endif

# A release build would take as long as all the tests.
test:
	@scripts/install-packages build engine pooler metrics lab
	scripts/with-postgresql-versions scripts/run-tests
	@# Those that show as ignored above run here, where both of their versions could be had.
	scripts/with-postgresql-versions sh -c 'if [ "$$NUMASTEER_TEST_PG14_BIN" ] && [ "$$NUMASTEER_TEST_PG18_BIN" ]; \
		then cargo test --workspace --locked --test access --test pgbouncer -- --ignored; fi'
	lab/run --bin-dir target/debug ci

fuzz:
	@scripts/install-packages build
	PROPTEST_CASES='$(CASES)' PROPTEST_RNG_SEED='$(SEED)' cargo test --workspace --locked fuzz::

lab: dist
	@scripts/install-packages build deb lab arm-lab
	lab/run --system '$(SYSTEM)' --kernel '$(KERNEL)' --dist target/dist \
		--released-deb "$$(lab/released-deb)" $(SCENARIOS)

bench: build
	@scripts/install-packages lab
	lab/bench $(BENCH)

lint:
	@scripts/install-packages build lint
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	scripts/lint

deb: build
	@scripts/install-packages deb
	units/build-deb

dist:
	@scripts/install-packages dist
	units/dist
	units/check-packages
