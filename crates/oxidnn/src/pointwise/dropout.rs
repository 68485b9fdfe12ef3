//! Dropout.

use oxidnn_core::require;
use oxidnn_ops::pointwise::dropout::{self as ops, Generator, Mask, xorwow};
use oxidnn_ops::registration::Registered;

use crate::tensor::packed_like;
use crate::{Args, Device, Operation, Result, Tensor, TensorDesc, View};

/// Where the mask of a [`Dropout`] is kept. As a tensor it is packed, row-major uint8, and not zero where it keeps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DropoutMask {
    /// Nowhere: the gradient draws it again, from the same seed and offset or the same states.
    #[default]
    Regenerated,
    /// The forward pass writes `mask`, and the gradient reads it.
    Stored,
    /// Both passes read `mask`, and take no seed, offset or states.
    Given,
}

/// Dropout: `y = x / (1 - rate)` where a random mask keeps an element, and zero elsewhere.
///
/// The mask comes from Philox, by the integer scalars `seed` and `offset` (both 0). Each pair of them gives an
/// independent mask, which is the same on every device and for any strides. The scalar `rate` changes the rate of a run.
///
/// ```
/// use oxidnn::{Args, Device, Dropout, DropoutMask, Plan, PlanOptions, Tensor};
///
/// let device = Device::auto()?;
/// let x = Tensor::from_slice(&device, &[8], &[1.0f32; 8])?;
/// let states = oxidnn::xorwow_states(&device, 1234, 16384)?;
/// let layer = Dropout::new(x.desc(), 0.1)?.mask(DropoutMask::Stored).xorwow(states.desc(), false)?;
/// let plan = Plan::new(&device, &layer.forward()?, &PlanOptions::new())?;
///
/// let (mut y, mut mask) = (Tensor::zeros(&device, layer.output_desc())?, Tensor::zeros(&device, &layer.mask_desc()?)?);
/// plan.run(Args::new().input("x", &x).input("states", &states).output("y", &mut y).output("mask", &mut mask))?;
/// assert_eq!(mask.to_vec::<u8>()?, [1, 0, 1, 1, 1, 1, 1, 0]);
/// # Ok::<(), oxidnn::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Dropout {
    x: TensorDesc,
    /// `None` in place.
    y: Option<TensorDesc>,
    rate: f64,
    noise_shape: Vec<usize>,
    mask: DropoutMask,
    generator: Generator,
}

impl Dropout {
    /// `x` is fp32, fp16 or bf16, with any strides. For the gradient it describes `dx`. The rate is from 0 to 1.
    pub fn new(x: &TensorDesc, rate: f64) -> Result<Self> {
        let y = Some(packed_like(x)?);
        let noise_shape = x.shape().to_vec();
        let generator = Generator::Philox { counter: false };
        Self { x: *x, y, rate, noise_shape, mask: DropoutMask::Regenerated, generator }.checked()
    }

    /// What `y` and `dy` are. By default they are packed, with the layout of `x`.
    pub fn output_desc(&self) -> &TensorDesc {
        self.y.as_ref().unwrap_or(&self.x)
    }

    /// Gives `y` and `dy` other strides.
    pub fn output(self, y: &TensorDesc) -> Result<Self> {
        Self { y: Some(*y), ..self }.checked()
    }

    /// Overwrites `x` going forward and `dy` going backward, which are then outputs. There is no `y` or `dx`.
    pub fn in_place(self) -> Self {
        Self { y: None, ..self }
    }

    /// Gives the mask a shape that broadcasts to that of `x`: `[n, c, 1, 1]` drops whole channels.
    pub fn noise_shape(self, shape: &[usize]) -> Result<Self> {
        Self { noise_shape: shape.to_vec(), ..self }.checked()
    }

    /// Says where the mask is kept.
    pub fn mask(self, mask: DropoutMask) -> Self {
        Self { mask, ..self }
    }

    /// What the tensor `mask` is.
    pub fn mask_desc(&self) -> Result<TensorDesc> {
        TensorDesc::new(crate::DType::U8, if self.x.is_empty() { self.x.shape() } else { &self.noise_shape })
    }

    /// Uses Philox with the input `counter`: two uint64 that are added to the seed and the offset when the work runs.
    /// Changing them gives a replayed graph a new mask.
    pub fn device_counter(self) -> Self {
        Self { generator: Generator::Philox { counter: true }, ..self }
    }

    /// Draws MIOpen's masks, from the tensor `states` that [`xorwow_states`] makes.
    ///
    /// If they `advance`, they are an output of the forward pass, and each run draws a new mask. The gradient never
    /// advances them: it needs a stored mask, or a copy of the states as they were.
    pub fn xorwow(self, states: &TensorDesc, advance: bool) -> Result<Self> {
        let expected = xorwow::states_desc(states.len() / 6)?;
        require(expected.same_elements(states), "the states", expected, states)?;
        Ok(Self { generator: Generator::Xorwow { states: states.len() / 6, advance }, ..self })
    }

    /// Input: `x`. Output: `y`. Also `mask`, `counter` and `states` where declared.
    pub fn forward(&self) -> Result<Operation> {
        let mask = [Mask::Absent, Mask::Stored, Mask::Given][self.mask as usize];
        self.operation(ops::Dropout::new(false, (&self.x, self.y.as_ref()), &self.noise_shape, mask, self.generator)?)
    }

    /// Input: `dy`. Output: `dx`. Also the input `mask`, or else `counter` or `states` where declared.
    pub fn backward(&self) -> Result<Operation> {
        let mask = if self.mask == DropoutMask::Regenerated { Mask::Absent } else { Mask::Given };
        let generator = match self.generator {
            Generator::Xorwow { states, .. } => Generator::Xorwow { states, advance: false },
            philox => philox,
        };
        let tensors = (self.output_desc(), self.y.map(|_| &self.x));
        self.operation(ops::Dropout::new(true, tensors, &self.noise_shape, mask, generator)?)
    }

    fn operation(&self, problem: ops::Dropout) -> Result<Operation> {
        let mut operation = Operation::new(problem);
        operation.scalars.set("rate", self.rate)?;
        ops::Dropout::check_scalars(&operation.scalars).map(|()| operation)
    }

    fn checked(self) -> Result<Self> {
        self.forward().map(|_| self)
    }
}

/// Drops elements at `rate`, with the Philox mask of `seed` and `offset`. The same call on `dy` gives the gradient.
///
/// ```
/// let x = oxidnn::Tensor::from_slice(&oxidnn::Device::auto()?, &[4], &[1.0f32; 4])?;
/// assert_eq!(oxidnn::dropout(&x, 0.5, 0, 0)?.to_vec::<f32>()?, [0.0, 2.0, 2.0, 2.0]);
/// assert!(oxidnn::dropout(&x, 1.5, 0, 0).is_err());
/// # Ok::<(), oxidnn::Error>(())
/// ```
pub fn dropout<'a>(x: impl Into<View<'a>>, rate: f64, seed: u64, offset: u64) -> Result<Tensor> {
    let x = x.into();
    let args = Args::new().input("x", x).integer("seed", seed).integer("offset", offset);
    Dropout::new(x.desc(), rate)?.forward()?.evaluate(x.device(), args, ["y"]).map(|[y]| y)
}

/// `count` XORWOW states as rocRAND seeds them: uint32, of the shape `[count, 6]`. MIOpen uses 16384.
///
/// There must be at least 256, and only whole groups of 256 are used.
pub fn xorwow_states(device: &Device, seed: u64, count: usize) -> Result<Tensor> {
    let desc = xorwow::states_desc(count)?;
    let states = oxidnn_core::memory::collect(xorwow::states(seed).take(count))?;
    Tensor::from_memory(device, &desc, states.as_flattened())
}
