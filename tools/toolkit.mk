# On a machine with a GPU but no CUDA Toolkit, NVRTC and cuBLASLt come from NVIDIA's wheels.

.PHONY: toolkit
run test test-gpu memcheck: toolkit

# An interpreter that PYTHON names is expected to have all that it needs.
ifdef python_tools
# The library looks here after the system's folders.
export VIRTUAL_ENV = $(CURDIR)/.venv

# The library knows where it looks and what suits the driver, so a run that needs both libraries
# is asked. Its log names the wheel for the first that is missing. With no GPU it names none.
MISSING_WHEEL = FASTINFER_CACHE_DIR= build/fastinfer bench examples/classifier.onnx --device=0 \
	--noTuning --tactic=gemm --skipInference --verbose 2>&1 | \
	sed -n "s/.* pip's \([a-z0-9-]*\),.*/\1/p" | head -n 1

# Two pips must not write to one venv at once.
toolkit: build/fastinfer | $(if $(filter test% memcheck,$(MAKECMDGOALS)),$(call python_tools,tests))
	@for library in NVRTC cuBLASLt; do \
	    wheel=$$($(MISSING_WHEEL)) && [ "$$wheel" ] || break; \
	    [ -x $(PYTHON) ] || python3 -m venv .venv || exit; \
	    $(PYTHON) -m pip install -c tools/toolkit-versions.txt $$wheel || exit; \
	    echo "To use $$wheel outside make, run: . .venv/bin/activate"; \
	done
endif
