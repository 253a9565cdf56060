# The newest JAX, so that a change in the format of its dumps is seen. scripts/check installs it in .deps/jax.
# Nothing is pinned, and nothing is here that could hold JAX back.
name: pipefit-jax
channels:
  - conda-forge
  - nodefaults
dependencies:
  - jax
  - jaxlib=*=*cpu*
