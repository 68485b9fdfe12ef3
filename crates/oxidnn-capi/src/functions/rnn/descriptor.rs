//! RNN descriptors.

use oxidnn::{RnnCell, RnnOptions};

use crate::functions::dropout::DropoutDescriptor;
use crate::functions::prelude::*;

#[derive(Clone, Copy, Hash)]
pub struct Settings {
    pub hidden: usize,
    pub layers: usize,
    input_mode: RNNInputMode,
    direction: RNNDirectionMode,
    cell: RNNMode,
    bias: RNNBiasMode,
    algorithm: RNNAlgo,
    data_type: DataType,
    pub dtype: DType,
}

impl Settings {
    pub fn options(&self, input_width: usize) -> RnnOptions {
        let cell = [RnnCell::Relu, RnnCell::Tanh, RnnCell::Lstm, RnnCell::Gru][self.cell as usize];
        let options = RnnOptions::new(cell, input_width, self.hidden).layers(self.layers).bias(self.has_bias());
        options.bidirectional(self.directions() == 2).skip_input(self.input_mode == RNNInputMode::skip)
    }

    pub fn has_bias(&self) -> bool {
        self.bias == RNNBiasMode::withBias
    }

    pub fn directions(&self) -> usize {
        1 + self.direction as usize
    }

    pub fn gates(&self) -> usize {
        [1, 1, 4, 3][self.cell as usize]
    }

    pub fn output_width(&self) -> usize {
        self.directions() * self.hidden
    }

    pub fn require_type(&self, name: &str, dtype: DType) -> Result {
        require(
            dtype == self.dtype,
            format_args!("the type of {name}"),
            format_args!("the RNN's, {}", self.dtype),
            dtype,
        )
    }
}

pub struct RnnDescriptor {
    /// `None` until it is set.
    settings: Option<Settings>,
    pub padding: RNNPaddingMode,
    /// What C passed, and what that points to.
    dropout: Option<(Ptr<DropoutDescriptor>, DropoutDescriptor)>,
}

objects! { RnnDescriptor: "miopenRNNDescriptor" }

impl RnnDescriptor {
    const NEW: Self = Self { settings: None, padding: RNNPaddingMode::NotPadded, dropout: None };

    pub fn settings(&self) -> Result<Settings> {
        self.settings.ok_or_else(|| bad("the RNN descriptor", "set", "a new one"))
    }

    /// The rate and the seed.
    pub fn dropout(&self) -> (f32, u64) {
        self.dropout.as_ref().map(|(_, dropout)| dropout.settings()).map_or((0.0, 0), |it| (it.rate, it.seed))
    }

    fn set(&mut self, settings: Settings) -> Result {
        let Settings { hidden, layers, dtype, .. } = settings;
        require(hidden > 0 && layers > 0, "hidden and layers", "at least 1", format_args!("{hidden} and {layers}"))?;
        require(matches!(dtype, DType::F32 | DType::F16 | DType::BF16), "the type", "fp32, fp16 or bf16", dtype)?;
        *self = Self { settings: Some(settings), ..Self::NEW };
        Ok(())
    }
}

exported! {
    /// Makes a descriptor, which must be set before it is used.
    fn miopenCreateRNNDescriptor(desc: Out<Ptr<RnnDescriptor>>) {
        desc.create(RnnDescriptor::NEW)
    }

    /// Frees it.
    fn miopenDestroyRNNDescriptor(desc: Option<Owned<RnnDescriptor>>) {
        Ok(())
    }

    /// Sets a network without dropout, and resets the padding mode. The algorithm has no effect.
    fn miopenSetRNNDescriptor(
        desc: &mut RnnDescriptor, hidden: Count, layers: Count, input_mode: RNNInputMode, direction: RNNDirectionMode,
        cell: RNNMode, bias: RNNBiasMode, algorithm: RNNAlgo, data_type: DataType,
    ) {
        let dtype = data_type.dtype()?;
        desc.set(Settings { hidden, layers, input_mode, direction, cell, bias, algorithm, data_type, dtype })
    }

    /// Likewise with dropout between the layers, by the rate and the seed that its descriptor has at each run.
    fn miopenSetRNNDescriptor_V2(
        desc: &mut RnnDescriptor, hidden: Count, layers: Count, dropout: Ptr<DropoutDescriptor>,
        input_mode: RNNInputMode, direction: RNNDirectionMode, cell: RNNMode, bias: RNNBiasMode, algorithm: RNNAlgo,
        data_type: DataType,
    ) {
        // SAFETY: an argument of this call.
        let shared = unsafe { Option::<&DropoutDescriptor>::from_c(dropout, "dropout") }?;
        let dtype = data_type.dtype()?;
        desc.set(Settings { hidden, layers, input_mode, direction, cell, bias, algorithm, data_type, dtype })?;
        desc.dropout = shared.map(|shared| (dropout, shared.clone()));
        Ok(())
    }

    /// What was set. Any pointer may be null.
    fn miopenGetRNNDescriptor(
        desc: &RnnDescriptor, cell: Option<Out<RNNMode>>, algorithm: Option<Out<RNNAlgo>>,
        input_mode: Option<Out<RNNInputMode>>, direction: Option<Out<RNNDirectionMode>>, bias: Option<Out<RNNBiasMode>>,
        hidden: Option<Out<i32>>, layers: Option<Out<i32>>,
    ) {
        desc.settings()?.report([hidden, layers], (input_mode, direction, cell, bias, algorithm))
    }

    /// Likewise, with the dropout descriptor and the type.
    fn miopenGetRNNDescriptor_V2(
        desc: &RnnDescriptor, hidden: Option<Out<i32>>, layers: Option<Out<i32>>,
        dropout: Option<Out<Ptr<DropoutDescriptor>>>, input_mode: Option<Out<RNNInputMode>>,
        direction: Option<Out<RNNDirectionMode>>, cell: Option<Out<RNNMode>>, bias: Option<Out<RNNBiasMode>>,
        algorithm: Option<Out<RNNAlgo>>, data_type: Option<Out<DataType>>,
    ) {
        data_type.set(desc.settings()?.data_type)?;
        dropout.set(desc.dropout.as_ref().map_or(Ptr::NULL, |(given, _)| *given))?;
        desc.settings()?.report([hidden, layers], (input_mode, direction, cell, bias, algorithm))
    }

    /// With padding, each step of x and y has as many rows as the first.
    fn miopenSetRNNPaddingMode(desc: &mut RnnDescriptor, mode: RNNPaddingMode) {
        desc.padding = mode;
        Ok(())
    }

    /// That mode.
    fn miopenGetRNNPaddingMode(desc: &RnnDescriptor, mode: Out<RNNPaddingMode>) {
        mode.set(desc.padding)
    }
}

type Maybe<T> = Option<Out<T>>;
type Modes = (Maybe<RNNInputMode>, Maybe<RNNDirectionMode>, Maybe<RNNMode>, Maybe<RNNBiasMode>, Maybe<RNNAlgo>);

impl Settings {
    fn report(
        &self,
        [hidden, layers]: [Maybe<i32>; 2],
        (input_mode, direction, cell, bias, algorithm): Modes,
    ) -> Result {
        hidden.set(int(self.hidden)?)?;
        layers.set(int(self.layers)?)?;
        input_mode.set(self.input_mode)?;
        direction.set(self.direction)?;
        cell.set(self.cell)?;
        bias.set(self.bias)?;
        algorithm.set(self.algorithm)
    }
}
