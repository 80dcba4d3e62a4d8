# Each target sets up .venv by itself. It needs Python 3.11 to 3.13.
PYTHON ?= python3
BIN := .venv/bin
# Without bytecode, importing TensorFlow takes three times as long.
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode \
	--python $(BIN)/python --constraints constraints.txt

# A few tests of each package, with no download.
QUICK := $(addprefix tests/, \
	cli/test_inspect.py \
	configs/parsing configs/test_reference.py configs/test_model_garden_calls.py \
	data/test_images.py data/sources/test_sources.py \
	evaluation/test_metrics.py \
	inference/test_inpaint.py \
	modeling/losses modeling/quantization \
	optimization/test_ema.py optimization/test_schedule.py \
	sampling/test_decoding.py \
	export/test_litert.py::test_only_overridden_layers_stay_in_float32 \
	stored \
	tasks/test_tokenizer.py::test_loss_has_the_authors_term_weights \
	training/test_model_garden_driver.py::test_train_step_takes_a_keras_optimizer \
	utils \
	weights/test_model_directory.py \
	test_docs.py::test_documented_command_parses \
	test_docs.py::test_links_resolve \
	test_reference.py::test_logits_loss_and_gradients_match_reference \
	test_reference.py::test_noisy_token_matches_reference)

.PHONY: demo serve test test-quick test-slow lint constraints

demo: .venv/package
	$(BIN)/bar demo --output=demo

serve: .venv/serve
	test -e demo/report.txt || $(BIN)/bar demo --output=demo
	$(BIN)/bar serve --model=demo --open

test: .venv/dev
	$(BIN)/pytest -n 2 --dist worksteal --durations 10

test-quick: .venv/dev
	HF_HUB_OFFLINE=1 $(BIN)/pytest $(QUICK)

test-slow: .venv/dev
	$(BIN)/pytest -m slow

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

constraints: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --extra dev --python-version 3.11 \
		--no-header --no-annotate pyproject.toml --output-file constraints.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/package: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

.venv/serve: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[serve]'
	touch $@ .venv/package

.venv/dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/serve .venv/package
