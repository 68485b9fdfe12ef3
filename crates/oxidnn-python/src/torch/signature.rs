//! A call's arguments, split into what chooses its recipe and what changes from call to call.

use std::ffi::c_void;

use dlpark::ffi::DLTensor;
use dlpark::python::consumer::exchange::ExchangeApi;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyList, PyString, PyTuple, PyType};

use super::host::Host;
use super::packed::PackedWeights;

/// Kernels are specialised on an address modulo this.
const ALIGNMENT: usize = 16;
/// Room for a convolution's backward pass, so that reading most calls allocates once.
const USUAL_WORDS: usize = 96;

/// Leads each argument's words, so that no two lists of arguments give the same signature.
#[repr(i64)]
enum Tag {
    None,
    Integer,
    Float,
    Sequence,
    Text,
    Type,
    Tensor,
    /// A tensor that DLPack cannot describe, such as a quantised one.
    Opaque,
    PackedWeights,
}

/// Reads tensors in place, without the checks and the capsule of `__dlpack__`.
pub struct Exchange(ExchangeApi);

// SAFETY: DLPack requires the table of functions to be static and never to change.
unsafe impl Send for Exchange {}
// SAFETY: as above.
unsafe impl Sync for Exchange {}

impl Exchange {
    pub fn of(tensor: &Bound<PyAny>) -> PyResult<Self> {
        let missing = || PyTypeError::new_err("this PyTorch lacks DLPack's C exchange interface; 2.11 has it");
        ExchangeApi::from_object(tensor.as_borrowed())?.map(Self).ok_or_else(missing)
    }

    /// The address of a tensor's first element.
    pub fn address(&self, tensor: &Bound<PyAny>) -> PyResult<usize> {
        self.0.with_tensor_view_no_sync(tensor.as_borrowed(), |tensor, _| address_of(tensor))
    }
}

fn address_of(tensor: &DLTensor) -> usize {
    tensor.data.expose_provenance().wrapping_add(tensor.byte_offset as usize)
}

/// One call.
pub struct Call {
    /// Every setting, and each tensor's device, type, shape, strides and alignment.
    pub signature: Vec<i64>,
    /// For each argument; zero for all but tensors.
    pub addresses: Vec<usize>,
    /// The current stream of the first tensor's device.
    pub stream: *mut c_void,
    /// Where the weights are kept in packed form, if they are frozen.
    pub packed: Option<Py<PackedWeights>>,
}

impl Call {
    /// The first argument must be a tensor. The signature starts with `prefix`.
    pub fn read(host: &Host, prefix: &[i64], arguments: &Bound<PyTuple>) -> PyResult<Self> {
        let mut call = Self {
            signature: Vec::with_capacity(USUAL_WORDS),
            addresses: Vec::with_capacity(2 * arguments.len()),
            stream: std::ptr::null_mut(),
            packed: None,
        };
        call.signature.extend_from_slice(prefix);
        let tensor_type = host.tensor_type.bind(arguments.py());
        for argument in arguments.iter_borrowed() {
            if is_instance(&argument, tensor_type) {
                call.add_tensor(&host.exchange, &argument);
            } else if let Ok(packed) = argument.cast_exact::<PackedWeights>() {
                call.packed = Some(packed.to_owned().unbind());
                call.signature.push(Tag::PackedWeights as i64);
                call.addresses.push(0);
            } else {
                add_setting(&mut call.signature, &argument)?;
                call.addresses.push(0);
            }
        }
        Ok(call)
    }

    fn add_tensor(&mut self, exchange: &Exchange, tensor: &Bound<PyAny>) {
        let Self { signature, addresses, stream, .. } = self;
        let address = exchange.0.with_tensor_view_no_sync(tensor.as_borrowed(), |tensor, current_stream| {
            let DLTensor { device, dtype, ndim, shape, strides, .. } = *tensor;
            let address = address_of(tensor);
            signature.extend([Tag::Tensor as i64, device.device_type.0.into(), device.device_id.into()]);
            signature.extend([dtype.code.0.into(), dtype.bits.into(), (address % ALIGNMENT) as i64, ndim.into()]);
            for axes in [shape, strides].into_iter().filter(|_| ndim > 0) {
                // SAFETY: since DLPack 1.2, both arrays of a tensor that has axes hold one value for each.
                signature.extend_from_slice(unsafe { std::slice::from_raw_parts(axes, ndim as usize) });
            }
            if addresses.is_empty() {
                *stream = current_stream;
            }
            address
        });
        if address.is_err() {
            signature.push(Tag::Opaque as i64);
        }
        addresses.push(address.unwrap_or(0));
    }
}

/// Python's own `isinstance` asks the tensors' metaclass, which takes ten times as long.
fn is_instance(value: &Bound<PyAny>, class: &Bound<PyType>) -> bool {
    // SAFETY: both are live objects, and the second is a type.
    unsafe { pyo3::ffi::PyObject_TypeCheck(value.as_ptr(), class.as_type_ptr()) != 0 }
}

fn add_setting(signature: &mut Vec<i64>, value: &Bound<PyAny>) -> PyResult<()> {
    if value.is_none() {
        signature.push(Tag::None as i64);
    } else if value.is_exact_instance_of::<PyInt>() || value.is_exact_instance_of::<PyBool>() {
        signature.extend([Tag::Integer as i64, value.extract()?]);
    } else if let Ok(list) = value.cast_exact::<PyList>() {
        add_sequence(signature, list.iter())?;
    } else if let Ok(tuple) = value.cast::<PyTuple>() {
        add_sequence(signature, tuple.iter())?;
    } else if let Ok(float) = value.cast::<PyFloat>() {
        signature.extend([Tag::Float as i64, float.value().to_bits() as i64]);
    } else if let Ok(text) = value.cast::<PyString>() {
        let text = text.to_str()?;
        signature.extend([Tag::Text as i64, text.len() as i64]);
        signature.extend(text.bytes().map(i64::from));
    } else if value.get_type().name()? == "dtype" {
        // Each `torch.dtype` exists once, and for ever.
        signature.extend([Tag::Type as i64, value.as_ptr().addr() as i64]);
    } else {
        return Err(PyTypeError::new_err(format!("oxidnn takes no argument like {value:?}")));
    }
    Ok(())
}

fn add_sequence<'py>(
    signature: &mut Vec<i64>,
    mut items: impl ExactSizeIterator<Item = Bound<'py, PyAny>>,
) -> PyResult<()> {
    signature.extend([Tag::Sequence as i64, items.len() as i64]);
    items.try_for_each(|item| add_setting(signature, &item))
}
