//! What to do for every call of one signature.

use std::ffi::c_void;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use oxidnn::embed::{HostBytes, RunRaw, prefer_large_pages};
use oxidnn::{Args, Stream};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::host::Host;
use super::packed::{PackedWeights, Parameter};
use super::signature::Call;
use crate::Result;
use crate::plan::{Plan, Scalars, with_scalars};

/// A slot, and an offset into it in bytes. The slots are the call's arguments, the scratch memory, and the results.
type Place = (usize, usize);

/// A function that makes a tensor, its arguments, and the tensor's bytes.
#[derive(FromPyObject)]
struct Allocation(Py<PyAny>, Py<PyTuple>, usize);

/// A function that reads a global setting, and the value that the recipe was made for.
#[derive(FromPyObject)]
struct Guard(Py<PyAny>, Py<PyAny>);

/// The results to return, by their number.
#[derive(FromPyObject)]
enum Returned {
    One(usize),
    Several(Vec<Option<usize>>),
}

struct Step {
    plan: oxidnn::Plan,
    parameters: Arc<[Parameter]>,
    /// The plan's inputs, and then its outputs.
    tensors: Vec<Place>,
    scalars: Scalars,
}

/// Python gives each step as a plan, a place for each tensor of that plan's request, and scalars.
fn read_steps(steps: &Bound<PyAny>) -> PyResult<Vec<Step>> {
    let step = |(plan, places, scalars): (PyRef<Plan>, Vec<Place>, Scalars)| {
        let tensors = plan.in_order_of_run(&places)?;
        Ok(Step { plan: plan.plan.clone(), parameters: plan.parameters.clone(), tensors, scalars })
    };
    steps.extract::<Vec<_>>()?.into_iter().map(step).collect()
}

/// Tensors to allocate and plans to run.
#[derive(FromPyObject)]
pub struct Work {
    scratch: Option<Allocation>,
    /// Where in the scratch memory the steps' common workspace starts.
    workspace: usize,
    results: Vec<Allocation>,
    #[pyo3(from_py_with = read_steps)]
    steps: Vec<Step>,
    returned: Returned,
}

/// How a call is run, and for how long that holds.
#[pyclass(frozen, module = "oxidnn._native")]
pub struct Recipe {
    /// What reports count such a call as.
    pub outcome: usize,
    guards: Vec<Guard>,
    /// Without any, the call goes to PyTorch.
    pub work: Option<Work>,
}

#[pymethods]
impl Recipe {
    /// The caller vouches that every place holds what its plan was told, for any call of the signature.
    #[new]
    fn new(outcome: usize, guards: Vec<Guard>, work: Option<Work>) -> Self {
        Self { outcome, guards, work }
    }
}

impl Recipe {
    /// Whether the global settings are still those that it was made for.
    pub fn is_current(&self, py: Python) -> PyResult<bool> {
        for Guard(read, expected) in &self.guards {
            if !read.bind(py).call0()?.eq(expected)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// A bound on the host memory that it holds.
    pub fn host_bytes(&self) -> usize {
        const ALLOCATION_BYTES: usize = 1 << 10;
        let Some(Work { steps, results, .. }) = &self.work else { return 0 };
        steps.iter().map(|step| step.plan.host_bytes()).sum::<usize>() + (1 + results.len()) * ALLOCATION_BYTES
    }
}

impl Work {
    /// Allocates the results and queues the steps.
    pub(crate) fn run(&self, py: Python, host: &Host, call: Call) -> Result<Py<PyAny>> {
        let Call { mut addresses, stream, packed, .. } = call;
        let is_on_cpu = self.steps.iter().all(|step| !step.plan.device().is_gpu());
        let allocate = |Allocation(make, arguments, bytes): &Allocation| {
            let tensor = make.bind(py).call1(arguments.bind(py))?;
            let address = host.exchange.address(&tensor)?;
            if is_on_cpu {
                // Large memory is often fresh from the system, and small pages take longer to fault in than to fill.
                prefer_large_pages(with_exposed_provenance_mut(address), *bytes);
            }
            PyResult::Ok((tensor, address))
        };
        // Once this is dropped, PyTorch's allocator reuses it only for later work on the same stream.
        let scratch = self.scratch.as_ref().map(allocate).transpose()?;
        let scratch_address = scratch.as_ref().map_or(0, |(_, address)| *address);
        addresses.push(scratch_address);
        let mut results = Vec::with_capacity(self.results.len());
        for allocation in &self.results {
            let (result, address) = allocate(allocation)?;
            results.push(result);
            addresses.push(address);
        }

        let stream = stream.expose_provenance();
        let packed = packed.as_ref().map(Py::get);
        py.detach(|| self.queue(&addresses, packed, scratch_address + self.workspace, stream))?;
        Ok(match &self.returned {
            Returned::One(number) => results.swap_remove(*number).unbind(),
            Returned::Several(numbers) => {
                let returned = numbers.iter().map(|number| number.map(|number| &results[number]));
                PyTuple::new(py, returned)?.into_any().unbind()
            }
        })
    }

    fn queue(
        &self,
        addresses: &[usize],
        packed: Option<&PackedWeights>,
        workspace: usize,
        stream: usize,
    ) -> oxidnn::Result<()> {
        let pointer = |&(slot, offset): &Place| with_exposed_provenance_mut::<c_void>(addresses[slot] + offset);
        let workspace = with_exposed_provenance_mut(workspace);
        for Step { plan, parameters, tensors, scalars } in &self.steps {
            // SAFETY: this is PyTorch's current stream on the plan's device, and no tensor of ours is used on it.
            let stream = unsafe { Stream::from_raw(plan.device(), with_exposed_provenance_mut(stream)) };
            let tensors = Vec::from_iter(tensors.iter().map(pointer));
            let args = with_scalars(Args::new().stream(&stream), scalars);
            // SAFETY: the arguments have the signature that the recipe was made for, the allocations are its own, and
            // its maker vouched for the places. PyTorch keeps all of them valid in the order of this stream.
            unsafe {
                match packed {
                    Some(packed) => packed.run(plan, args, parameters, &tensors, workspace)?,
                    None => plan.run_raw(&args, &tensors, workspace)?,
                }
            }
        }
        Ok(())
    }
}
