# The program as each compiler builds the library, unoptimised so as to be quick.
build/fastinfer-by-gcc build/fastinfer-by-clang: build/fastinfer-by-%: build/checksums
	$* -std=c99 -I. $(CLI) $(IMPLEMENTATION) $(LDLIBS) -o $(DRAFT) && $(PUBLISH)

# NVRTC, nvcc and CUDA's headers, from NVIDIA's wheels, so that no test of them is ever skipped.
# They lie apart from the venv's packages, where the library would find them and PyTorch has its own.
ifdef python_tools
test test-gpu: .venv/cuda/cuda.txt
endif

# Of cuBLAS only the headers are wanted, and nvcc looks for its libraries in lib64.
.venv/cuda/cuda.txt: tests/compilers/cuda.txt always | $(call python_tools,tests)
	@cmp -s $< $@ || { rm -rf $(@D) && $(PYTHON) -m pip install --no-deps --target $(@D) -r $< && \
	    rm $(@D)/nvidia/cu13/lib/lib*blas* && ln -s lib $(@D)/nvidia/cu13/lib64 && cp $< $@; }
