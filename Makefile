BIN := .venv/bin
# uv finds or downloads the Python of .python-version, so any python3 is enough to start.
UV := build/uv/bin/uv

.PHONY: demo test test-conformance test-install test-windows lint

demo: .venv/export.installed
	$(BIN)/python examples/draw_sheet.py demo/sheet.tif
	$(BIN)/mapsam-edge export examples/roads.pth -o demo/roads.mapsam
	$(BIN)/mapsam-edge infer --engine demo/roads.mapsam demo/sheet.tif -o demo/out --vectors lines
	@echo "Open demo/out/sheet.tif.roads.preview.png"

test: .venv/dev.installed
	scripts/install-system-packages chromium:chromium /usr/sbin/lighttpd:lighttpd \
		/usr/lib/iipimage-server/iipsrv.fcgi:iipimage-server
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test-conformance: .venv/dev.installed
	$(BIN)/pytest --full-conformance tests/integration/test_conformance.py

test-install: $(UV)
	.ci/install 3.15

test-windows: .venv/dev.installed
	scripts/install-system-packages wine:wine /usr/lib/wine/wine64:wine64 \
		x86_64-w64-mingw32-ld:binutils-mingw-w64-x86-64
	.ci/windows

lint: .venv/dev.installed
	scripts/install-system-packages shellcheck:shellcheck
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	shellcheck .ci/* scripts/*
	npx --yes @biomejs/biome@2.6.13 lint --error-on-warnings $$(git ls-files '*.js' '*.css')

$(UV):
	python3 -m venv build/uv
	build/uv/bin/pip install --quiet uv

.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear --seed .venv

.venv/%.installed: .venv/pyvenv.cfg pyproject.toml CMakeLists.txt $(wildcard kernels/*) | $(UV)
	$(UV) pip install --quiet --python $(BIN)/python --editable ".[$*]"
	touch $@
