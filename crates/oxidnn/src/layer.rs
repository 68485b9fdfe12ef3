//! What the layers and the one-call functions of simple ops share. All of it derives from an op's registration.

use oxidnn_core::plan::Scalars;
use oxidnn_ops::registration::{Registered, Tensors};

use crate::{Activation, Operation, Result, TensorDesc};

/// An op's settings and the tensors that were declared for it, from which each pass is built.
#[derive(Clone, Debug)]
pub(crate) struct Layer<P: Registered> {
    /// Those of the forward pass.
    pub settings: P::Settings,
    /// Every operand of the forward pass, `y` among them, and the gradients that were given a description.
    tensors: Vec<(&'static str, TensorDesc)>,
    /// The defaults for runs of any pass.
    pub scalars: Scalars,
}

impl<P: Registered> Layer<P> {
    /// Checks the forward pass, and infers its outputs.
    pub fn new(settings: P::Settings, inputs: &[(&'static str, &TensorDesc)]) -> Result<Self> {
        P::build(&settings, &inputs.iter().map(|&(name, desc)| (name, *desc)).collect()).map(Self::from_forward)
    }

    /// The layer of which this is the forward pass.
    pub fn from_forward(problem: P) -> Self {
        let tensors = problem.operands().iter().map(|operand| (operand.name, operand.desc)).collect();
        Self { settings: problem.settings(), tensors, scalars: problem.scalars() }
    }

    /// Makes the parameters of the op's activation the defaults of its scalars.
    pub fn with_parameters(mut self, activation: Activation) -> Result<Self> {
        activation.set_defaults(&mut self.scalars)?;
        Ok(self)
    }

    /// Declares a tensor, or describes it anew. The passes check it.
    pub fn with(mut self, name: &'static str, desc: &TensorDesc) -> Self {
        self.tensors.retain(|&(declared, _)| declared != name);
        self.tensors.push((name, *desc));
        self
    }

    pub fn output_desc(&self) -> &TensorDesc {
        let found = self.tensors.iter().find(|&&(name, _)| name == "y");
        found.map_or_else(|| unreachable!("every forward pass writes y"), |(_, desc)| desc)
    }

    /// The pass that these settings choose.
    pub fn operation(&self, settings: &P::Settings) -> Result<Operation> {
        let mut operation = Operation::new(P::build(settings, &Tensors::from_iter(self.tensors.iter().copied()))?);
        // A pass need not take every scalar of the layer.
        for (name, _) in operation.key.problem.scalars().iter() {
            if let Some((_, value)) = self.scalars.iter().find(|&(known, _)| known == name) {
                operation.scalars.set(name, value)?;
            }
        }
        Ok(operation)
    }
}

/// Declares a public layer over a [`Layer`], for an op whose passes are forward and backward.
///
/// It has `output_desc` and `output`, and those of `forward`, `backward` and `input_gradient` that are listed.
macro_rules! layer {
    ($(#[$doc:meta])* pub struct $name:ident($problem:ty); $($(#[$method_doc:meta])* fn $method:ident;)*) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct $name($crate::layer::Layer<$problem>);

        impl $name {
            /// What `y` and `dy` are. By default they are packed, with the layout of `x` unless the layer names another.
            pub fn output_desc(&self) -> &$crate::TensorDesc {
                self.0.output_desc()
            }

            /// Gives `y` and `dy` other strides, or whatever else the layer allows them.
            pub fn output(self, y: &$crate::TensorDesc) -> $crate::Result<Self> {
                let layer = Self(self.0.with("y", y));
                // A loss's `dy` may have a shape that its `y` may not.
                layer.forward().or_else(|error| layer.backward().map_err(|_| error))?;
                Ok(layer)
            }

            $($crate::layer::layer!(@$method $(#[$method_doc])*);)*
        }
    };
    (@forward $(#[$doc:meta])*) => {
        $(#[$doc])*
        pub fn forward(&self) -> $crate::Result<$crate::Operation> {
            self.0.operation(&self.0.settings)
        }
    };
    (@backward $(#[$doc:meta])*) => {
        $(#[$doc])*
        pub fn backward(&self) -> $crate::Result<$crate::Operation> {
            let mut settings = self.0.settings.clone();
            settings.pass = oxidnn_ops::registration::Direction::Backward;
            self.0.operation(&settings)
        }
    };
    (@input_gradient) => {
        /// Gives `dx` other strides. By default it is packed, with the layout of `x`.
        pub fn input_gradient(self, dx: &$crate::TensorDesc) -> Self {
            Self(self.0.with("dx", dx))
        }
    };
}
pub(crate) use layer;

/// Declares one-call functions, as `fn NAME(INPUTS; OTHER PARAMETERS) -> OUTPUTS { OPERATION }`.
///
/// Each input is a view, and is named as the operation names it. Each output comes back as a new tensor.
macro_rules! one_call {
    ($(
        $(#[$doc:meta])*
        pub fn $name:ident($first:ident $(, $input:ident)* $(; $($parameter:ident: $type:ty),*)?) -> $outputs:tt $operation:block
    )*) => {$(
        $(#[$doc])*
        pub fn $name<'a>(
            $first: impl Into<$crate::View<'a>>,
            $($input: impl Into<$crate::View<'a>>,)*
            $($($parameter: $type),*)?
        ) -> $crate::Result<$crate::layer::one_call!(@type $outputs)> {
            let $first = $first.into();
            $(let $input = $input.into();)*
            let operation: $crate::Result<$crate::Operation> = $operation;
            let args = $crate::Args::new().input(stringify!($first), $first)$(.input(stringify!($input), $input))*;
            $crate::layer::one_call!(@evaluate operation?, $first.device(), args, $outputs)
        }
    )*};
    (@type $output:ident) => { $crate::Tensor };
    (@type ($($output:ident),+)) => { ($($crate::layer::one_call!(@type $output)),+) };
    (@evaluate $operation:expr, $device:expr, $args:expr, $output:ident) => {
        $operation.evaluate($device, $args, [stringify!($output)]).map(|[result]| result)
    };
    (@evaluate $operation:expr, $device:expr, $args:expr, ($($output:ident),+)) => {
        $operation.evaluate($device, $args, [$(stringify!($output)),+]).map(Into::into)
    };
}
pub(crate) use one_call;
