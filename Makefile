# Each target makes its own virtual environment, with the Python of .python-version and the latest
# release of each library. VERSIONS=oldest or newest pins a set from tools/versions instead.
# ARGS goes to the program.
export VERSIONS
SUFFIX := $(if $(VERSIONS),-$(VERSIONS))
DEMO := .venv-demo$(SUFFIX)
TEST := .venv-test$(SUFFIX)
INPUTS := .python-version pyproject.toml tools/make_venv.sh $(wildcard tools/versions/*)

.PHONY: demo test lint benchmarks

demo: $(DEMO)/.ready
	$(DEMO)/bin/python -m examples.demo $(ARGS)

test: $(TEST)/.ready
	$(TEST)/bin/python -m pytest -q -n auto --maxprocesses 16 --dist worksteal $(ARGS)

lint: $(TEST)/.ready
	$(TEST)/bin/ruff check .
	$(TEST)/bin/ruff format --check .
	$(TEST)/bin/mypy

benchmarks: $(TEST)/.ready
	$(TEST)/bin/python -m benchmarks $(ARGS)

$(DEMO)/.ready: $(INPUTS)
	tools/make_venv.sh $(DEMO) -e '.[flax,torch]' --group demo
	touch $@

$(TEST)/.ready: $(INPUTS)
	LOWER_FOR_CUDA=1 tools/make_venv.sh $(TEST) -e '.[flax,hf]' --group test --group lint
	touch $@
