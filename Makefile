PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
# More workers than cores, because many tests mostly wait for Slurm or for a timer.
PYTEST := $(BIN)/pytest --numprocesses $(or $(JOBS),6) --dist load --maxschedchunk 1
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: run setup lint test test-full test-quick test-hydra test-gpu test-site cluster cluster-deps chaos bench

run: .venv/installed ## Train the default experiment on 2 ranks
	$(BIN)/python src/infra/launch.py procs_per_node=2 overwrite=true ignore_uncommitted_changes=true $(ARGS)

setup: .venv/installed-dev ## Create .venv with the project, its extras and the development tools

lint: setup
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck .ci/run src/infra/*.sh tests/*.sh tests/site/*.sh

test: TESTS := not lengthy and not variant and not (slurm and slow) and
test test-full: setup ## Everything that needs no GPU; `test` leaves out the longest and most variants
	@if ! command -v sbatch >/dev/null && [ -z "$(SUDO)" ] && [ -f /etc/debian_version ]; then \
	  echo "No Slurm here: installing Debian's packages for the test cluster. No service is started."; \
	  $(MAKE) --no-print-directory cluster-deps; \
	fi
	$(PYTEST) -m '$(TESTS) not gpu and not site' $(ARGS)

test-quick: setup ## The tests that train nothing and need no cluster
	$(PYTEST) -m 'not slow and not slurm and not gpu and not site' $(ARGS)

test-hydra: setup .venv/newest-hydra ## The config tests once more, on Hydra 1.4
	PYTHONPATH=$(CURDIR)/.venv/newest-hydra $(PYTEST) tests/config $(ARGS)

test-gpu: setup
	$(BIN)/pytest -m gpu $(ARGS)

test-site: setup .site/built ## The Slurm tests and a site's policies, as an ordinary user (needs root)
	tests/site/enter.sh .site $(BIN)/python $(PYTEST) -p no:cacheprovider -m 'slurm or site' $(ARGS)

cluster: setup ## A three-node Slurm on loopback, until Ctrl-C (needs root)
	$(BIN)/python -m tests.cluster

cluster-deps:
	$(SUDO) tests/install_packages.sh slurmctld slurmd slurm-client munge

chaos: setup ## Every interruption of the commands, then a seeded campaign of faults (needs root)
	$(BIN)/python -m tests.interruptions
	$(BIN)/python -m tests.chaos $(ARGS)

bench: .venv-bench/installed ## Measure snaplaunch beside its peers (needs root)
	.venv-bench/bin/python -m benchmarks $(ARGS)

.site/built: tests/site/build.sh
	tests/site/build.sh .site

.venv/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv --clear .venv
	$(PIP) --editable .
	@touch $@

.venv/installed-dev: .venv/installed
	$(PIP) --editable '.[dev,tensorboard,tpe,wandb]'
	@touch $@

.venv/newest-hydra: .venv/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $@ hydra-core==1.4.0rc3 omegaconf==2.4.1rc2
	@touch $@

.venv-bench/installed: setup.cfg constraints.txt benchmarks/requirements.txt
	$(PYTHON) -m venv --clear .venv-bench
	.venv-bench/bin/pip install --quiet --constraint constraints.txt --editable '.[tpe]' --requirement benchmarks/requirements.txt
	@touch $@
