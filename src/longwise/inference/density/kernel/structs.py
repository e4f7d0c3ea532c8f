"""The structs that describe a model to the kernel. Dimensions are data, so one compilation serves every model.

A *tile* is a set of whole subjects on which all passes complete before the next tile starts. A *chunk* is a
range of tiles that one thread runs. A *block* is LANE_COUNT nodes or records of one tile, and its *frame* is
its region of the workspace. *Gather indices* hold one index for each lane of a block, usually the address of
the lane's parent frame. An *offset* in a frame counts SIMD vectors, and an *address* counts floats in the
workspace.
"""

from longwise.compiled.memory import (
    DoubleVectorPointer,
    FloatPointer,
    IntPointer,
    Pointer,
    Struct,
    VectorPointer,
)
from longwise.compiled.replay import TapeState
from longwise.families.buffers import LikelihoodBuffers


class GaussianNode(Struct):
    """The shape of x = u + S e, and the offsets of the node's arrays in a frame.

    Column j of S is zero outside the rows a with inherited_size <= a <= inherited_size + bandwidth + j.
    """

    size: int  # d: the length of x
    innovation_size: int  # q: the length of e
    inherited_size: int
    bandwidth: int
    # The information [J | g], (d, d + 1), is at offset 0. The reverse pass overwrites it with its adjoint.
    x_offset: int
    x_bar_offset: int
    u_offset: int
    u_bar_offset: int
    s_offset: int  # (d, q)
    cholesky_offset: int  # (q, q): chol(I + S'JS), with the reciprocals of its diagonal
    gain_offset: int  # [M | v], (q, d + 1)
    message_offset: int  # [J - M'M | g - M'v], (d, d + 1), lower triangle
    shift_offset: int  # v - M u
    z_offset: int
    z_bar_offset: int
    e_offset: int
    log_density_offset: int  # the node's term of the log density


class BlockSet(Struct):
    tile_starts: IntPointer  # (tiles + 1,): each tile's first block, then the block count
    frame_offsets: IntPointer  # (tiles,): the workspace offset of each tile's first frame
    frame_size: int
    gather_indices: IntPointer
    index_vector_count: int  # vectors of gather indices per block; the first addresses the parents
    latent_offset: int  # the offset of the first block in the whitened latents z
    columns: VectorPointer
    column_count: int  # data columns per block


class TreeLevel(Struct):
    """The nodes of one group. A block's second vector of gather indices selects each node's time gap."""

    blocks: BlockSet
    node: GaussianNode
    parent_node: GaussianNode
    is_process_step: IntPointer  # per block: whether the parent is the previous state of a latent process
    transition_offset: int
    # The first parameter of the table that holds S by rows and then the transitions: (q * q + q, gap_count).
    table_offset: int
    gap_count: int


class ProductTerm(Struct):
    """One product that is added to element `target` of an array. Each term list defines the other fields."""

    target: int
    column: int
    source: int
    extra: int


class ProductTermList(Struct):
    count: int
    items: Pointer[ProductTerm]


class BatchLikelihood(Struct):
    kernel: int
    first_slot: int
    predictor_count: int
    data: DoubleVectorPointer  # the data columns of `LikelihoodBuffers`, block by block
    column_count: int
    parameter_offset: int


class ObservationBatch(Struct):
    """Records with one structure: rows, listed units of one type, or pools of unlisted units of several types.

    Predictor slot `type_index * predictor_count + k` holds predictor k of one unit type. `node`, whose state is the
    predictors, holds the record-level effects.
    """

    blocks: BlockSet
    node: GaussianNode
    parent_node: GaussianNode
    type_count: int
    predictor_count: int
    has_members: bool
    has_scaled_sites: bool
    site_offset: int  # the start of the first block's w and h, and a pool's proportions and constants
    site_size: int
    site_scale_indices: IntPointer  # per predictor: the parameter that multiplies its Gaussian site
    fixed_starts: IntPointer  # (slots + 1,): each slot's first fixed term, then the term count
    fixed_terms: IntPointer  # (terms, 2): a column index, and the index of the parameter that it multiplies
    crossed_terms: ProductTermList  # slot += column * parameters[source + gather indices number `extra`]
    loading_terms: ProductTermList  # slot += column * parent's x[source]; `extra` is the slot's predictor
    # Loading terms `column` and `source` contribute to the parent's [J | g][target]; `extra` is 1 off the
    # diagonal.
    pair_terms: ProductTermList
    # Each unit type's S[target] += column * parameters[source]; `extra` is the column of S.
    factor_terms: ProductTermList
    likelihood_count: int
    likelihoods: Pointer[BatchLikelihood]
    base_offset: int  # (slots,): the linear predictors without the tree's effects
    site_base_offset: int  # (predictors,): the base at which the upward pass evaluates the sites
    eta_offset: int
    log_likelihood_offset: int
    eta_bar_offset: int
    base_bar_offset: int
    weight_offset: int  # (loading terms,): the weights of the loadings in the upward pass
    type_s_offset: int  # (slots, q)
    proportion_offset: int  # (slots,): each slot's proportion of its pool's summed rate
    member_sums_offset: int  # (slots + q,): the members' summed exp(effect), then their summed z


class PoolMembers(Struct):
    """The unlisted units of one type in a batch of pools. Column 0 is the mask of active lanes."""

    blocks: BlockSet
    pool: ObservationBatch
    type_index: int
    factor_terms: ProductTermList  # predictor `target` += column * parameters[source] * z[extra]


class UnresolvedConstraint(Struct):
    """A zero-truncation constraint that no observed count satisfies, so that a latent count must."""

    missing_sum_address: int  # the sum of the selected rates whose counts are missing
    log_density_address: int
    remainder_count: int
    selected_sum_addresses: IntPointer  # per remainder: the sum of its selected rates
    unselected_sum_addresses: IntPointer
    remainders: FloatPointer


class RateSums(Struct):
    """Sums of Poisson rates. The gather indices of `summands` address eta, its adjoint, and the sum."""

    summands: BlockSet
    totals: BlockSet  # columns: the remainder, and 1 if the sum's count is zero-truncated
    unresolved_starts: IntPointer
    unresolved_constraints: Pointer[UnresolvedConstraint]


class WorkspaceReadPlan(Struct):
    """The floats to copy from the workspace to `output` after each tile's forward passes."""

    tile_starts: IntPointer
    source_addresses: IntPointer
    output_indices: IntPointer
    output: FloatPointer


class KernelPass(Struct):
    """A compiled `function(struct, worker, tile)` that returns its terms of the log density."""

    function: int
    struct: int  # the address of a TreeLevel, ObservationBatch, PoolMembers or RateSums


class KernelProgram(Struct):
    """The read-only description of a model, which the chains of one fit share."""

    passes: Pointer[KernelPass]
    pass_count: int
    forward_pass_count: int  # the leading passes, which compute the log density without its gradient
    run_chunk: int
    chunk_count: int
    chunk_starts: IntPointer
    # The tape maps the first `input_count` coordinates to the kernel's parameters and the log prior.
    run_tape_forward: int
    run_tape_backward: int
    step_count: int
    tape_size: int
    input_count: int
    latent_start: int  # the index of the first element of z in the position
    parameter_offset: int
    parameter_count: int
    lanewise_parameter_count: int  # the leading parameters, whose adjoints are accumulated per lane
    log_prior_offset: int


class KernelWorker(Struct):
    """One thread's buffers, and its pointers to the inputs and outputs of the current evaluation.

    Both precisions share `workspace` and `scratch`, so a pass may read only what the current evaluation has
    written.
    """

    workspace: VectorPointer
    scratch: VectorPointer
    lanewise_parameters_bar: DoubleVectorPointer
    likelihood_buffers: LikelihoodBuffers
    sites: DoubleVectorPointer
    parameters: FloatPointer
    parameters_bar: FloatPointer
    z: DoubleVectorPointer
    z_bar: DoubleVectorPointer


class DensityState(Struct):
    """One chain's mutable state of the density."""

    float64_program: KernelProgram
    float32_program: KernelProgram
    program: KernelProgram  # the program of the current evaluation
    tape: TapeState
    worker: KernelWorker
    is_collapsed: bool  # if true, z is not part of the position, and keeps the values set from Python
    z: DoubleVectorPointer
    z_bar: DoubleVectorPointer
    chunk_results: FloatPointer  # (chunks, parameter_count + 1): the adjoints, then the log density
    counters: IntPointer  # the numbers of unclaimed and of unfinished chunks
    first_tile: int  # Only the tiles in this range are evaluated.
    tile_stop: int
    is_reading: bool
    read_plan: WorkspaceReadPlan
