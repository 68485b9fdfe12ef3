//! Arrays that come and go through DLPack.

use std::sync::Arc;

use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDevice, DLDeviceType};
use dlpark::metadata::Dynamic;
use dlpark::python::{ExportRequest, from_dlpack};
use dlpark::{AllocationDeleter, DlpackFlags, Managed, ManagedTensorBase};
use oxidnn::{Args, DType, Plan, Stream, Tensor, TensorDesc, View};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyTuple;

use crate::{Failure, Result};

const TYPES: [(DType, DLDataType); 14] = [
    (DType::F32, DLDataType::scalar(DLDataTypeCode::FLOAT, 32)),
    (DType::F16, DLDataType::scalar(DLDataTypeCode::FLOAT, 16)),
    (DType::BF16, DLDataType::scalar(DLDataTypeCode::BFLOAT, 16)),
    (DType::F64, DLDataType::scalar(DLDataTypeCode::FLOAT, 64)),
    (DType::I8, DLDataType::scalar(DLDataTypeCode::INT, 8)),
    (DType::I32, DLDataType::scalar(DLDataTypeCode::INT, 32)),
    (DType::I64, DLDataType::scalar(DLDataTypeCode::INT, 64)),
    (DType::U8, DLDataType::scalar(DLDataTypeCode::UINT, 8)),
    (DType::U16, DLDataType::scalar(DLDataTypeCode::UINT, 16)),
    (DType::U32, DLDataType::scalar(DLDataTypeCode::UINT, 32)),
    (DType::U64, DLDataType::scalar(DLDataTypeCode::UINT, 64)),
    (DType::F8E4M3, DLDataType::scalar(DLDataTypeCode::FLOAT8_E4M3FN, 8)),
    (DType::F8E5M2, DLDataType::scalar(DLDataTypeCode::FLOAT8_E5M2, 8)),
    // Masks. It comes after uint8, so no result has this type.
    (DType::U8, DLDataType::scalar(DLDataTypeCode::BOOL, 8)),
];

/// Each kind of GPU, and how its devices' names start.
const GPUS: [(DLDeviceType, &str); 2] = [(DLDeviceType::CUDA, "cuda:"), (DLDeviceType::ROCM, "hip:")];

/// What keeps an array's memory alive.
enum Owner {
    Library(Box<Tensor>),
    Producer(#[expect(dead_code, reason = "only dropped")] AllocationDeleter),
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Self::Library(tensor) = self {
            // Consumers may have queued reads on any stream, and DLPack's deleter does not say which. So wait for all,
            // as `cudaFree` does. After a fault, nothing runs.
            let _ = tensor.device().synchronize();
        }
    }
}

/// A tensor in another library's memory or in ours.
#[pyclass(frozen, module = "oxidnn._native")]
pub struct Array {
    desc: TensorDesc,
    address: usize,
    device: DLDevice,
    owner: Arc<Owner>,
}

fn bad_buffer(error: impl ToString) -> PyErr {
    PyBufferError::new_err(error.to_string())
}

/// DLPack's code and width, in NumPy's words.
fn type_name(dtype: DLDataType) -> String {
    match ["int", "uint", "float", "handle", "bfloat", "complex", "bool"].get(usize::from(dtype.code.0)) {
        Some(kind) => format!("{kind}{}", dtype.bits),
        None => format!("{dtype:?}"),
    }
}

/// The device that computes on an array in this memory.
fn device_for(memory: DLDevice) -> Result<DLDevice> {
    match memory.device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST | DLDeviceType::ROCMHOST => Ok(DLDevice::CPU),
        DLDeviceType::CUDA | DLDeviceType::ROCM => Ok(memory),
        DLDeviceType::CUDAMANAGED => Ok(DLDevice { device_type: DLDeviceType::CUDA, ..memory }),
        got => {
            Err(Failure::argument(format_args!("an array must be on the CPU or a CUDA or ROCm device, got {got:?}")))
        }
    }
}

#[pymethods]
impl Array {
    /// Takes over a capsule. Returns `None` if a stride is negative or the data is misaligned, which a copy mends.
    ///
    /// `is_on_host` says that the producer reads it on the CPU, whatever memory it is in.
    #[staticmethod]
    fn adopt(capsule: Bound<PyAny>, is_on_host: bool) -> Result<Option<Self>> {
        let imported = from_dlpack(capsule.as_borrowed(), None, None)?;
        let tensor = imported.validate().map_err(bad_buffer)?;
        let Some(&(dtype, _)) = TYPES.iter().find(|(_, theirs)| *theirs == tensor.dtype()) else {
            let got = type_name(tensor.dtype());
            let known = TYPES.map(|(_, theirs)| type_name(theirs)).join(", ");
            return Err(Failure::argument(format_args!("an array's type must be one of {known}, got {got}")));
        };
        let device = if is_on_host { DLDevice::CPU } else { device_for(tensor.device())? };
        let unsigned = |values: &[i64]| values.iter().map(|&it| usize::try_from(it).ok()).collect::<Option<Vec<_>>>();
        let strides = tensor.strides_or_compact().map_err(bad_buffer)?;
        let Some((shape, strides)) = unsigned(tensor.shape()).zip(unsigned(&strides)) else { return Ok(None) };
        let address = tensor.data_ptr().expose_provenance().wrapping_add(tensor.byte_offset() as usize);
        let desc = TensorDesc::strided(dtype, &shape, &strides)?.aligned_to(address);
        if !address.is_multiple_of(dtype.size()) && !desc.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self { desc, address, device, owner: Arc::new(Owner::Producer(imported.into_deleter())) }))
    }

    /// What a request for a plan says of it after its name.
    #[getter]
    fn description<'py>(&self, py: Python<'py>) -> PyResult<(String, Bound<'py, PyTuple>, Bound<'py, PyTuple>, usize)> {
        let Self { desc, .. } = self;
        Ok((
            desc.dtype().to_string(),
            PyTuple::new(py, desc.shape())?,
            PyTuple::new(py, desc.strides())?,
            desc.alignment(),
        ))
    }

    /// `cpu`, `cuda:N` or `hip:N`.
    #[getter]
    fn device(&self) -> String {
        let gpu = GPUS.iter().find(|(device_type, _)| *device_type == self.device.device_type);
        gpu.map_or("cpu".into(), |(_, prefix)| format!("{prefix}{}", self.device.device_id))
    }

    /// The same elements without those of `axes` that have the length 1.
    fn squeeze(&self, axes: Vec<usize>) -> Result<Self> {
        let all = self.desc.shape().iter().zip(self.desc.strides()).enumerate();
        let kept = all.filter(|&(axis, (&length, _))| length != 1 || !axes.contains(&axis));
        let (shape, strides): (Vec<usize>, Vec<usize>) = kept.map(|(_, axis)| axis).unzip();
        let desc = TensorDesc::strided(self.desc.dtype(), &shape, &strides)?.aligned_to(self.address);
        Ok(Self { desc, owner: self.owner.clone(), ..*self })
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        (self.device.device_type.0, self.device.device_id)
    }

    /// Results are finished before they are returned, so the consumer's stream has nothing to wait for.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Py<PyAny>> {
        let request = ExportRequest::parse(stream, max_version, dl_device, copy)?;
        request.export_zero_copy(py, self.device, DlpackFlags::empty(), || self.export(), || self.export())
    }
}

impl Array {
    fn view<'a>(&'a self, device: &'a oxidnn::Device) -> Result<View<'a>> {
        if self.device() != device.name() {
            let expected = device.name();
            let got = self.device();
            return Err(Failure::argument(format_args!("every array must be on {expected}, got one on {got}")));
        }
        // SAFETY: the owner keeps the memory alive on that device, and the producer ordered the default stream after
        // its writes. As in NumPy, it is up to the user that no other thread writes meanwhile.
        Ok(unsafe { View::from_raw(device, &self.desc, std::ptr::with_exposed_provenance(self.address))? })
    }

    fn export<M: ManagedTensorBase>(&self) -> PyResult<Managed<M>> {
        let known = TYPES.iter().find(|(ours, _)| *ours == self.desc.dtype());
        let &(_, dtype) = known.ok_or_else(|| bad_buffer(format_args!("cannot export {}", self.desc.dtype())))?;
        let layout = Dynamic::new(self.desc.shape(), self.desc.strides());
        let mut tensor = layout.initialize_as::<M>(self.owner.clone()).map_err(bad_buffer)?;
        tensor.set_data(std::ptr::with_exposed_provenance_mut(self.address)).set_device(self.device).set_dtype(dtype);
        // SAFETY: every field is set from a valid tensor, whose owner the export holds.
        Ok(unsafe { tensor.finish() })
    }
}

impl From<Tensor> for Array {
    fn from(tensor: Tensor) -> Self {
        let name = tensor.device().name();
        let gpu = GPUS.iter().find_map(|&(device_type, prefix)| {
            Some(DLDevice { device_type, device_id: name.strip_prefix(prefix)?.parse().ok()? })
        });
        let desc = *tensor.desc();
        let address = View::from(&tensor).as_raw().expose_provenance();
        let owner = Arc::new(Owner::Library(Box::new(tensor)));
        Self { desc, address, device: gpu.unwrap_or(DLDevice::CPU), owner }
    }
}

pub type NamedArrays<'py> = Vec<(PyBackedStr, PyRef<'py, Array>)>;

/// Runs `plan` with the scalars in `args`, waits, and returns its outputs in new arrays.
///
/// An output starts as a copy of the array of its name, or else as zeros. An array that the plan does not take only
/// described the layer, as a bias does for its gradient.
pub fn evaluate(py: Python, plan: &Plan, arrays: &NamedArrays, args: Args) -> Result<Vec<(&'static str, Array)>> {
    let device = plan.device();
    let views = arrays.iter().map(|(name, array)| Ok((&**name, array.view(device)?))).collect::<Result<Vec<_>>>()?;
    let find = |name: &str| views.iter().find(|(given, _)| *given == name).map(|&(_, view)| view);
    // SAFETY: CUDA's default stream lasts for ever. It is the one that the inputs' producers were asked to order.
    let stream = unsafe { Stream::from_raw(device, std::ptr::null_mut()) };
    let results = py.detach(|| -> oxidnn::Result<_> {
        let mut results = Vec::new();
        for (name, desc) in plan.outputs() {
            let mut result = Tensor::zeros(device, &desc)?;
            if let Some(initial) = find(name) {
                device.stream().wait(&stream.record()?)?;
                result.copy_from(initial).and(device.stream().synchronize())?;
            }
            results.push((name, result));
        }
        let inputs = plan.inputs().into_iter().filter_map(|(name, _)| Some((name, find(name)?)));
        let args = inputs.fold(args.stream(&stream), |args, (name, view)| args.input(name, view));
        let queued = plan.run(results.iter_mut().fold(args, |args, (name, result)| args.output(name, result)));
        // Even after a failure: the inputs' owners may free them once this returns.
        queued.and(stream.synchronize())?;
        for (_, status) in results.extract_if(.., |(name, _)| *name == "status") {
            oxidnn::check_status(&status)?;
        }
        Ok(results)
    })?;
    Ok(results.into_iter().map(|(name, result)| (name, result.into())).collect())
}
