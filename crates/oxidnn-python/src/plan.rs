//! Plans, and the two ways to run one: on addresses, and on arrays.

use std::ffi::c_void;
use std::ptr::{null_mut, with_exposed_provenance_mut};

use oxidnn::{Args, DType, DeviceOptions, Operation, PlanOptions, Stream, Tensor, TensorDesc, View, ViewMut};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::array::Array;
use crate::{Failure, Result};

/// A CPU or a GPU.
#[pyclass(frozen, module = "oxidnn._native")]
pub struct Device(oxidnn::Device);

#[pymethods]
impl Device {
    #[new]
    fn new(py: Python, name: &str, threads: Option<usize>) -> Result<Self> {
        let options = threads.into_iter().fold(DeviceOptions::new(), DeviceOptions::threads);
        Ok(Self(py.detach(|| oxidnn::Device::open(name, &options))?))
    }
}

/// One of an operation's tensors.
#[derive(Clone, Copy)]
struct Operand {
    name: &'static str,
    desc: TensorDesc,
    written: bool,
}

#[derive(FromPyObject)]
enum Scalar {
    Integer(u64),
    Float(f64),
}

type Scalars = Vec<(PyBackedStr, Scalar)>;

fn with_scalars<'a>(args: Args<'a>, scalars: &'a Scalars) -> Args<'a> {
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
        let settings = serde_json::from_str(settings).map_err(Failure::argument)?;
        let defaults = Vec::from_iter(defaults.iter().map(|(name, value)| match *value {
            Scalar::Integer(value) => (&**name, value.into()),
            Scalar::Float(value) => (&**name, value.into()),
        }));
        let case = oxidnn_registry::find(op)?.build(&settings, &self.tensors()?.into_iter().collect(), &defaults)?;
        Ok(oxidnn::front_end::operation(case))
    }
}

fn pointer(address: usize) -> *mut c_void {
    with_exposed_provenance_mut(address)
}

/// One pass of an op, ready to run on tensors like those that it was asked for with.
#[pyclass(frozen, module = "oxidnn._native")]
pub struct Plan {
    plan: oxidnn::Plan,
    /// For each tensor of the request. `None` only described the layer, as a bias does for its gradient.
    given: Vec<Option<Operand>>,
    outputs: Vec<(&'static str, TensorDesc)>,
    scratch: TensorDesc,
}

#[pymethods]
impl Plan {
    #[new]
    fn new(py: Python, device: &Device, request: Request, tune: bool) -> Result<Self> {
        let operation = request.operation()?;
        let inputs = operation.inputs();
        let outputs = operation.outputs();
        // Each run compares these with what the operation expects.
        let operand = |(given, desc): &(&str, TensorDesc)| {
            let find = |among: &[(&'static str, TensorDesc)], written| {
                among.iter().find(|(name, _)| name == given).map(|&(name, _)| Operand { name, desc: *desc, written })
            };
            find(&inputs, false).or_else(|| find(&outputs, true))
        };
        let plan = py.detach(|| oxidnn::Plan::new(&device.0, &operation, &PlanOptions::new().tune(tune)))?;
        let scratch = TensorDesc::new(DType::U8, &[plan.workspace_bytes()])?;
        Ok(Self { plan, given: request.tensors()?.iter().map(operand).collect(), outputs, scratch })
    }

    /// The shape of one output of an op. Nothing is planned.
    #[staticmethod]
    fn output_shape(request: Request, name: &str) -> Result<Vec<usize>> {
        let outputs = request.operation()?.outputs();
        let shape = outputs.iter().find(|(known, _)| *known == name).map(|(_, desc)| desc.shape().to_vec());
        shape.ok_or_else(|| Failure::argument(format_args!("{} does not write {name}", request.0)))
    }

    /// The scratch bytes that `run` needs.
    #[getter]
    fn workspace(&self) -> usize {
        self.plan.workspace_bytes()
    }

    /// A bound on the host memory that the plan holds.
    #[getter]
    fn host_bytes(&self) -> usize {
        oxidnn::front_end::HostBytes::host_bytes(&self.plan)
    }

    /// Queues a run. It neither allocates on the device nor waits for it.
    ///
    /// The caller vouches for the memory: an address for each tensor of the request, in order and as described, and a
    /// workspace, all valid in the order of `stream`, which belongs to the device's primary context.
    fn run(&self, py: Python, addresses: Vec<usize>, stream: usize, workspace: usize, scalars: Scalars) -> Result<()> {
        let device = self.plan.device();
        // SAFETY: the caller vouches for the stream, and no tensor of ours is used on it.
        let stream = unsafe { Stream::from_raw(device, pointer(stream)) };
        // SAFETY: the caller vouches for the workspace, which has this size.
        let scratch = unsafe { ViewMut::from_raw(device, &self.scratch, pointer(workspace))? };
        let mut args = with_scalars(Args::new().stream(&stream).workspace(scratch), &scalars);
        for (Operand { name, desc, written }, at) in self.operands(addresses) {
            // A large result is often fresh from the system, and its small pages would take longer to fault in than to fill.
            if written && !device.is_gpu() {
                oxidnn::front_end::prefer_large_pages(pointer(at).cast(), desc.span_bytes());
            }
            args = if written {
                // SAFETY: the caller vouches for the address; the run refuses an output that overlaps another tensor.
                args.output(name, unsafe { ViewMut::from_raw(device, &desc, pointer(at))? })
            } else {
                // SAFETY: the caller vouches for the address.
                args.input(name, unsafe { View::from_raw(device, &desc, pointer(at))? })
            };
        }
        Ok(py.detach(|| self.plan.run(args))?)
    }

    /// Runs on the request's first tensors, waits, and returns the outputs in new arrays.
    fn evaluate(&self, py: Python, arrays: Vec<PyRef<Array>>, scalars: Scalars) -> Result<Vec<Array>> {
        let device = self.plan.device();
        // SAFETY: CUDA's default stream lasts for ever. It is the one that the inputs' producers were asked to order.
        let stream = unsafe { Stream::from_raw(device, null_mut()) };
        let mut args = with_scalars(Args::new().stream(&stream), &scalars);
        for (operand, array) in self.operands(&arrays) {
            args = args.input(operand.name, array.view(device)?);
        }
        let results = py.detach(|| {
            let zeros = self.outputs.iter().map(|(_, desc)| Tensor::zeros(device, desc));
            let mut results = zeros.collect::<oxidnn::Result<Vec<_>>>()?;
            let outputs = self.outputs.iter().zip(&mut results);
            let queued = self.plan.run(outputs.fold(args, |args, ((name, _), result)| args.output(name, result)));
            // Even after a failure: the inputs' owners may free them once this returns.
            queued.and(stream.synchronize()).map(|()| results)
        })?;
        Ok(results.into_iter().map(Array::from).collect())
    }

    fn __repr__(&self) -> String {
        self.plan.to_string()
    }
}

impl Plan {
    /// Pairs values that follow the request's order with their operands.
    fn operands<T>(&self, values: impl IntoIterator<Item = T>) -> impl Iterator<Item = (Operand, T)> {
        self.given.iter().zip(values).filter_map(|(operand, value)| Some(((*operand)?, value)))
    }
}
