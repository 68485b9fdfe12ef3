//! One pass of a network over a batch.

use std::sync::Arc;

use oxidnn_core::plan::{Access, Operand, Problem, Scalars, Work};
use oxidnn_core::tensor::{DType, Fill, TensorDesc};
use oxidnn_core::{Result, named_enum, require};

use super::tape::Tape;
use super::{RnnCell, RnnOptions, RnnStates, RnnWeightLayout, Sequences, Weights};

/// The limit of the matrix products that a pass is built from.
const MOST_PRODUCTS: f64 = (1u64 << 50) as f64;

named_enum! {
    /// What is computed.
    pub enum RnnPass as "the pass" {
        /// y from x.
        Inference = "inference",
        /// y and the reserve from x.
        Training = "training",
        /// dx and the deltas from dy and the reserve.
        BackwardData = "backward_data",
        /// dw from x, the reserve and the deltas.
        BackwardWeights = "backward_weights",
    }
}

/// One pass of a network over a batch, with valid sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RnnProblem {
    pub(super) options: RnnOptions,
    pub(super) weights: Weights,
    pub(super) sequences: Sequences,
    pub(super) dtype: DType,
    pub(super) states: RnnStates,
    /// Whether runs take the scalars `dropout` and `seed`.
    pub(super) dropout: bool,
    pub(super) pass: RnnPass,
}

impl RnnProblem {
    /// Checks the sizes. Cell states are ignored unless the cell is an LSTM, and dropout in inference.
    pub fn new(
        options: &RnnOptions,
        sequences: &Sequences,
        dtype: DType,
        mut states: RnnStates,
        dropout: bool,
        pass: RnnPass,
    ) -> Result<Self> {
        let weights = Weights::new(options)?;
        require(dtype.is_common_float(), "the type of x", "fp32, fp16 or bf16", dtype)?;
        let widest = weights.elements().max(2 * options.layers * Tape::new(options).record_width);
        let products = sequences.rows().max(sequences.batch()) as f64 * widest as f64;
        require(products < MOST_PRODUCTS, "the rows times the weights", "below 2^50", format_args!("{products:.1e}"))?;
        if options.cell != RnnCell::Lstm {
            (states.initial[1], states.last[1]) = (false, false);
        }
        let dropout = dropout && matches!(pass, RnnPass::Training | RnnPass::BackwardData);
        let problem = Self { options: *options, weights, sequences: sequences.clone(), dtype, states, dropout, pass };
        problem.describe().map(|_| problem)
    }

    /// The states that are given or wanted. The weight gradient has none of them as an operand.
    pub fn states(&self) -> RnnStates {
        self.states
    }

    pub(super) fn is_backward(&self) -> bool {
        matches!(self.pass, RnnPass::BackwardData | RnnPass::BackwardWeights)
    }

    /// The names of the h and the c that a sweep starts from, and of those that it ends with.
    pub(super) fn state_names(&self) -> [[&'static str; 2]; 2] {
        if self.is_backward() { [["dhy", "dcy"], ["dhx", "dcx"]] } else { [["hx", "cx"], ["hy", "cy"]] }
    }

    fn describe(&self) -> Result<Vec<Operand>> {
        use {Access::*, RnnPass::*};
        let Self { options, sequences, pass, .. } = self;
        let mut operands = Vec::new();
        let mut add = |name: &'static str, shape: &[usize], access, fill| {
            let operand = Operand::new(name, &TensorDesc::new(self.dtype, shape)?, access).filled(fill);
            // Weights of one sign would amplify the rounding errors of earlier steps.
            let is_weight = name.starts_with('w');
            // A ReLU's gradient reads only the signs of its records. If none were negative the recurrence would be
            // linear, and a constant dy would settle it where every step repeats one rounding error, which then adds up.
            let is_relu_mask = name == "reserve" && *pass == BackwardData && options.cell == RnnCell::Relu;
            operands.push(if is_weight || is_relu_mask { operand.with_fixed_fill() } else { operand });
            Result::<()>::Ok(())
        };

        let x = sequences.shape(options.input);
        let y = sequences.shape(options.output_width());
        if *pass == BackwardData {
            add("dy", &y, Read, Fill::UNIT)?;
            add("dx", &x, Write, Fill::UNIT)?;
        } else {
            add("x", &x, Read, Fill::between(-2.0, 2.0))?;
        }
        if !self.is_backward() {
            add("y", &y, Write, Fill::UNIT)?;
        }

        // As frameworks initialise them. Such a recurrence forgets its rounding errors, which the reference counts on.
        let bound = (options.hidden as f32).sqrt().recip();
        let is_gradient = usize::from(*pass == BackwardWeights);
        let fill = Fill::between(-bound, bound);
        let access = [Read, Write][is_gradient];
        match options.layout {
            RnnWeightLayout::Miopen => add(["w", "dw"][is_gradient], &[self.weights.elements()], access, fill)?,
            RnnWeightLayout::PyTorch => {
                self.weights.iter().try_for_each(|(_, it)| add(it.names[is_gradient], &it.shape, access, fill))?;
            }
        }

        let RnnStates { initial, last } = self.states;
        let present = if self.is_backward() { [last, initial] } else { [initial, last] };
        for ((names, present), access) in self.state_names().into_iter().zip(present).zip([Read, Write]) {
            for (kind, width) in [options.state_width(), options.hidden].into_iter().enumerate() {
                if present[kind] && *pass != BackwardWeights {
                    let shape = [options.layers * options.directions, sequences.batch(), width];
                    add(names[kind], &shape, access, Fill::UNIT)?;
                }
            }
        }

        if *pass != Inference {
            // Gates lie between 0 and 1.
            let fill = if options.gates() > 1 { Fill::between(-0.25, 1.0) } else { Fill::UNIT };
            add("reserve", &[self.input_at(options.layers)], if *pass == Training { Write } else { Read }, fill)?;
        }
        if self.is_backward() {
            add("deltas", &[self.deltas_at(options.layers, 0)], [Write, Read][is_gradient], Fill::UNIT)?;
        }
        Ok(operands)
    }
}

impl Problem for RnnProblem {
    fn operands(&self) -> Vec<Operand> {
        // `new` saw it succeed.
        self.describe().unwrap_or_default()
    }

    fn scalars(&self) -> Scalars {
        if self.dropout { Scalars::default().with("dropout", 0.0).with("seed", 0) } else { Scalars::default() }
    }

    fn work(&self) -> Work {
        let matrices: usize = self.weights.iter().filter(|(_, it)| it.shape.len() == 2).map(|(_, it)| it.len()).sum();
        let steps: usize = self.sequences.lengths().iter().sum();
        let bytes = self.operands().iter().map(|operand| operand.desc.bytes() as f64).sum();
        Work { flops: 2.0 * matrices as f64 * steps as f64, bytes }
    }

    fn list_bytes(&self) -> usize {
        // The solutions of the matrix products, which layers share.
        const PRODUCTS_BYTES: usize = 64 << 10;
        // The places of one layer's parameters in one direction, and its tasks.
        const LAYER_BYTES: usize = 8 << 10;
        let layers = self.options.layers * self.options.directions;
        PRODUCTS_BYTES + layers * LAYER_BYTES + size_of_val(self.sequences.table())
    }

    /// With few steps, rounding errors have no time to grow.
    fn miniature(&self) -> Option<Arc<dyn Problem>> {
        let sequences = Sequences::uniform(self.sequences.layout(), 3, self.sequences.batch().min(32)).ok()?;
        let problem = Self::new(&self.options.layers(1), &sequences, self.dtype, self.states, false, self.pass);
        Some(Arc::new(problem.ok()?))
    }

    fn always_needs_workspace(&self) -> bool {
        true
    }
}
