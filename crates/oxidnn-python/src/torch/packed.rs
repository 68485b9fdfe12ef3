//! Frozen weights, packed on their first use.

use std::ffi::c_void;
use std::sync::{Arc, Mutex, PoisonError};

use oxidnn::{Args, Plan, TensorDesc, View, ViewMut};
use pyo3::prelude::*;

/// The tensor that is packed.
const WEIGHTS: &str = "w";
/// Each shape of the input may want another form. Beyond this many, the oldest goes.
const MOST_FORMS: usize = 4;

/// The packed forms of one tensor of weights. As a kernel's argument, it promises that the call's `w` never changes.
#[pyclass(frozen, module = "oxidnn._native")]
#[derive(Default)]
pub struct PackedWeights(Mutex<Vec<Form>>);

struct Form {
    /// The address of the weights that were packed.
    source: usize,
    packed: Arc<oxidnn::PackedWeights>,
}

#[pymethods]
impl PackedWeights {
    #[new]
    fn new() -> Self {
        Self::default()
    }
}

impl PackedWeights {
    /// Runs a plan that was made for constant weights. Its `tensors` are the inputs and then the outputs.
    ///
    /// # Safety
    /// As for `RunRaw::run_raw`.
    pub unsafe fn run<'a>(
        &self,
        plan: &'a Plan,
        mut args: Args<'a>,
        parameters: &[Parameter],
        tensors: &[*mut c_void],
        workspace: *mut c_void,
    ) -> oxidnn::Result<()> {
        let device = plan.device();
        let mut packed = None;
        for (&Parameter { name, ref desc, is_output }, &address) in parameters.iter().zip(tensors) {
            if is_output {
                // SAFETY: the caller's promise.
                args = args.output(name, unsafe { ViewMut::from_raw(device, desc, address)? });
                continue;
            }
            // SAFETY: the caller's promise.
            let view = unsafe { View::from_raw(device, desc, address)? };
            if name == WEIGHTS {
                packed = Some(self.form_for(plan, view, address.addr())?);
            } else {
                args = args.input(name, view);
            }
        }
        if plan.workspace_bytes() > 0 {
            let bytes = TensorDesc::new(oxidnn::DType::U8, &[plan.workspace_bytes()])?;
            // SAFETY: the caller's promise.
            args = args.workspace(unsafe { ViewMut::from_raw(device, &bytes, workspace)? });
        }
        plan.run(packed.iter().fold(args, |args, packed| args.packed(WEIGHTS, packed)))
    }

    fn form_for(&self, plan: &Plan, weights: View, source: usize) -> oxidnn::Result<Arc<oxidnn::PackedWeights>> {
        let mut forms = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(form) = forms.iter().find(|form| form.source == source && plan.accepts(&form.packed)) {
            return Ok(form.packed.clone());
        }
        let packed = Arc::new(plan.pack(weights)?);
        forms.truncate(MOST_FORMS - 1);
        forms.insert(0, Form { source, packed: packed.clone() });
        Ok(packed)
    }
}

/// One tensor of a plan.
pub struct Parameter {
    pub name: &'static str,
    pub desc: TensorDesc,
    pub is_output: bool,
}

impl Parameter {
    /// An operation's inputs, and then its outputs.
    pub fn all_of(operation: &oxidnn::Operation) -> Arc<[Self]> {
        let tagged = |is_output| move |(name, desc)| Self { name, desc, is_output };
        let inputs = operation.inputs().into_iter().map(tagged(false));
        inputs.chain(operation.outputs().into_iter().map(tagged(true))).collect()
    }
}
