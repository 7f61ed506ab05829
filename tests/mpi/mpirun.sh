#!/usr/bin/env bash
# mpirun for tests and benchmarks: this machine only, over shared memory, with any number of ranks.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_plm=isolated OMPI_MCA_oob_tcp_if_include=lo
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_mtl=^ofi,psm,psm2 OMPI_MCA_osc=sm
# Containers often forbid one process to read another's memory.
export OMPI_MCA_btl_vader_single_copy_mechanism=none
# Ranks that wait must leave the processors to those that work.
export OMPI_MCA_mpi_yield_when_idle=1
exec mpirun --oversubscribe --bind-to none --stdin none "$@"
