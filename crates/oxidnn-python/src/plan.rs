//! Devices and plans.

use std::sync::Arc;

use oxidnn::embed::{self, HostBytes};
use oxidnn::{Args, DeviceOptions, Operation, PlanOptions, TensorDesc};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::array::{Array, NamedArrays};
use crate::threads::ParallelFor;
use crate::torch::Parameter;
use crate::{Failure, Result};

/// A CPU or a GPU.
#[pyclass(frozen, module = "oxidnn._native")]
pub struct Device(oxidnn::Device);

#[pymethods]
impl Device {
    /// `threads` lends PyTorch's: their number, and the address of its `torch_parallel_for`.
    #[new]
    fn new(py: Python, name: &str, threads: Option<(usize, usize)>, reserved_sms: usize) -> Result<Self> {
        let mut options = DeviceOptions::new().reserved_multiprocessors(reserved_sms);
        if let Some((count, address)) = threads {
            // SAFETY: the caller vouches for the address, and Python never unloads PyTorch.
            options = options.threads(count).executor(unsafe { ParallelFor::at(address) });
        }
        Ok(Self(py.detach(|| oxidnn::Device::open(name, &options))?))
    }
}

#[derive(FromPyObject)]
pub enum Scalar {
    Integer(u64),
    Float(f64),
}

pub type Scalars = Vec<(PyBackedStr, Scalar)>;

pub fn with_scalars<'a>(args: Args<'a>, scalars: &'a Scalars) -> Args<'a> {
    scalars.iter().fold(args, |args, (name, value)| match *value {
        Scalar::Integer(value) => args.integer(name, value),
        Scalar::Float(value) => args.scalar(name, value),
    })
}

/// A tensor without its data, as Python writes it: name, type, shape, strides in elements, and address modulo 16.
type Described = (String, String, Vec<usize>, Vec<usize>, usize);

/// What Python asks for: a registered op, its tensors, its settings as JSON, and the defaults of its scalars.
#[derive(FromPyObject)]
struct Request(String, Vec<Described>, String, Scalars);

impl Request {
    fn tensors(&self) -> Result<Vec<(&str, TensorDesc)>> {
        let mut tensors = Vec::new();
        for (name, dtype, shape, strides, address) in &self.1 {
            tensors.push((name.as_str(), TensorDesc::strided(dtype.parse()?, shape, strides)?.aligned_to(*address)));
        }
        Ok(tensors)
    }

    fn operation(&self) -> Result<Operation> {
        let Self(op, _, settings, defaults) = self;
        Ok(embed::operation(op, settings, &self.tensors()?, &with_scalars(Args::new(), defaults))?)
    }
}

/// The kernels of a plan that are still to be compiled.
#[pyclass(frozen, module = "oxidnn._native")]
pub struct MissingKernels(oxidnn::Device, oxidnn::Solution);

#[pymethods]
impl MissingKernels {
    /// Those of the untuned plan for a request, if it lacks any.
    #[staticmethod]
    fn of(py: Python, device: &Device, request: Request, workspace_limit: usize) -> Result<Option<Self>> {
        let operation = request.operation()?;
        let solution =
            py.detach(|| operation.choose(&device.0, &PlanOptions::new().workspace_limit(workspace_limit)))?;
        Ok(solution.needs_compiling(&device.0).then(|| Self(device.0.clone(), solution)))
    }

    fn compile(&self, py: Python) {
        py.detach(|| self.1.compile(&self.0));
    }
}

/// One pass of an op, ready to run on tensors like those that it was asked for with.
#[pyclass(frozen, module = "oxidnn._native")]
pub struct Plan {
    pub plan: oxidnn::Plan,
    /// The names of the request's tensors. Some only describe the layer, as a bias does for its gradient.
    given: Vec<String>,
    inputs: Vec<&'static str>,
    outputs: Vec<(&'static str, TensorDesc)>,
    /// For a run with packed weights, which takes its tensors by name.
    pub parameters: Arc<[Parameter]>,
}

#[pymethods]
impl Plan {
    #[new]
    fn new(py: Python, device: &Device, request: Request, tune: bool, workspace_limit: usize) -> Result<Self> {
        let operation = request.operation()?;
        let inputs = operation.inputs();
        let outputs = operation.outputs();
        // Runs on bare addresses compare no descriptions, so an op must not have inferred another than it was given.
        for (name, desc) in request.tensors()? {
            let operand = inputs.iter().chain(&outputs).find(|(known, _)| *known == name);
            if let Some((_, expected)) = operand.filter(|(_, expected)| !expected.same_elements(&desc)) {
                return Err(Failure::argument(format_args!("{name} must be {expected}, got {desc}")));
            }
        }
        let options = PlanOptions::new().tune(tune).workspace_limit(workspace_limit);
        let plan = py.detach(|| oxidnn::Plan::new(&device.0, &operation, &options))?;
        let parameters = Parameter::all_of(&operation);
        let given = request.1.into_iter().map(|(name, ..)| name).collect();
        Ok(Self { plan, given, inputs: inputs.into_iter().map(|(name, _)| name).collect(), outputs, parameters })
    }

    /// The name of every op, and the names of its settings.
    #[staticmethod]
    fn registered() -> Vec<(&'static str, &'static [&'static str])> {
        embed::ops().collect()
    }

    /// The shape of one output of an op. Nothing is planned.
    #[staticmethod]
    fn output_shape(request: Request, name: &str) -> Result<Vec<usize>> {
        let outputs = request.operation()?.outputs();
        let shape = outputs.iter().find(|(known, _)| *known == name).map(|(_, desc)| desc.shape().to_vec());
        shape.ok_or_else(|| Failure::argument(format_args!("{} does not write {name}", request.0)))
    }

    /// The microseconds that the cost model expects of a run. Nothing is compiled.
    #[staticmethod]
    fn estimate(py: Python, device: &Device, request: Request) -> Result<f64> {
        let operation = request.operation()?;
        Ok(py.detach(|| operation.choose(&device.0, &PlanOptions::new()))?.estimate().as_secs_f64() * 1e6)
    }

    /// The scratch bytes that a run needs.
    #[getter]
    fn workspace(&self) -> usize {
        self.plan.workspace_bytes()
    }

    /// A bound on the host memory that the plan holds.
    #[getter]
    fn host_bytes(&self) -> usize {
        self.plan.host_bytes()
    }

    /// Runs on named arrays, waits, and returns the outputs in new arrays.
    fn evaluate(&self, py: Python, arrays: NamedArrays, scalars: Scalars) -> Result<Vec<(&'static str, Array)>> {
        crate::array::evaluate(py, &self.plan, &arrays, with_scalars(Args::new(), &scalars))
    }

    fn __repr__(&self) -> String {
        self.plan.to_string()
    }
}

impl Plan {
    /// Takes a value for each tensor of the request, and returns those of the inputs and then those of the outputs.
    pub(crate) fn in_order_of_run<T: Copy>(&self, values: &[T]) -> Result<Vec<T>> {
        let value = |name: &&str| {
            let found = self.given.iter().zip(values).find(|(given, _)| given == name);
            found.map(|(_, value)| *value).ok_or_else(|| Failure::argument(format_args!("{name} must be given")))
        };
        self.inputs.iter().chain(self.outputs.iter().map(|(name, _)| name)).map(value).collect()
    }
}
