"""The input and output buffers of a family's kernel: strided blocks of SIMD vectors."""

from longwise.compiled.memory import DoubleVectorPointer, FloatPointer, Struct


class LikelihoodBuffers(Struct):
    """For block i, with `offset = i * stride` and `row = data + i * data_stride`, a family's kernel reads

    - `eta[offset + j]`, linear predictor j;
    - `row[0]`, the observation's weight, or 0 in a padding lane (whose other data are those of a valid observation);
    - `row[1:]`, the columns of `Family.build_kernel_data`;
    - `parameters[k]`, the family parameters, followed by the constant 1.

    It sets `log_density[offset]` to the weighted log density and `gradient[offset + j]` to its derivative with
    respect to predictor j, and adds the derivative with respect to parameter k to `parameter_gradient[k]`.
    It returns 0.
    """

    block_count: int
    stride: int
    eta: DoubleVectorPointer
    log_density: DoubleVectorPointer
    gradient: DoubleVectorPointer
    data_stride: int
    data: DoubleVectorPointer
    parameters: FloatPointer
    parameter_gradient: DoubleVectorPointer
