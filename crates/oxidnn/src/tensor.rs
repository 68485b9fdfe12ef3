//! Tensors that own their memory.

use std::fmt;

use oxidnn_core::device::Buffer;
use oxidnn_core::require;

use crate::view::Raw;
use crate::{Device, Element, Result, TensorDesc, View, ViewMut};

/// An array on a device. Dropping it is safe at any time: its memory is freed after the work that uses it.
pub struct Tensor {
    device: Device,
    desc: TensorDesc,
    buffer: Buffer,
}

impl Tensor {
    /// A tensor of zeros.
    pub fn zeros(device: &Device, desc: &TensorDesc) -> Result<Self> {
        Ok(Self::over(device, desc, Buffer::filled(&device.stream().0, desc.span_bytes(), 0)?))
    }

    /// A row-major copy of `data`.
    pub fn from_slice<T: Element>(device: &Device, shape: &[usize], data: &[T]) -> Result<Self> {
        Self::from_memory(device, &TensorDesc::new(T::DTYPE, shape)?, data)
    }

    /// A copy of `data`, which has the layout of `desc`: channels-last, for example.
    pub fn from_memory<T: Element>(device: &Device, desc: &TensorDesc, data: &[T]) -> Result<Self> {
        require(T::DTYPE == desc.dtype(), "the data's type", desc.dtype(), T::DTYPE)?;
        require(
            size_of_val(data) == desc.span_bytes(),
            "the data's length",
            desc.span_bytes() / size_of::<T>(),
            data.len(),
        )?;
        let buffer = Buffer::uninitialized(&device.stream().0, desc.span_bytes())?;
        // SAFETY: exactly the new buffer.
        unsafe { device.stream().0.upload(buffer.address(), bytemuck::cast_slice(data))? };
        Ok(Self::over(device, desc, buffer))
    }

    /// For a result that one run is about to write in full. It must not be returned unless that run succeeds.
    pub(crate) fn for_result(device: &Device, desc: &TensorDesc) -> Result<Self> {
        match desc.span_bytes() == desc.bytes() {
            true => Ok(Self::over(device, desc, Buffer::uninitialized(&device.stream().0, desc.span_bytes())?)),
            false => Self::zeros(device, desc),
        }
    }

    fn over(device: &Device, desc: &TensorDesc, buffer: Buffer) -> Self {
        Self { device: device.clone(), desc: desc.aligned_to(buffer.address().0), buffer }
    }

    /// Its type, shape and strides.
    pub fn desc(&self) -> &TensorDesc {
        &self.desc
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.desc.shape()
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The elements in row-major order, whatever the strides. It waits for the work that writes them.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        View::from(self).to_vec()
    }

    /// Another tensor in this one's memory, starting `offset` elements in: a slice, a reshape or a transpose.
    pub fn view(&self, desc: &TensorDesc, offset: usize) -> Result<View<'_>> {
        self.raw().part(desc, offset).map(View)
    }

    /// Likewise, for writing.
    pub fn view_mut(&mut self, desc: &TensorDesc, offset: usize) -> Result<ViewMut<'_>> {
        self.raw().part(desc, offset).map(ViewMut)
    }

    pub(crate) fn raw(&self) -> Raw<'_> {
        Raw { device: &self.device, desc: self.desc, address: self.buffer.address(), owner: Some(&self.buffer) }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw().fmt(f)
    }
}

/// A packed tensor of the type, the shape and the layout of `desc`, for a result.
pub(crate) fn packed_like(desc: &TensorDesc) -> Result<TensorDesc> {
    TensorDesc::packed(desc.dtype(), desc.shape(), desc.layout())
}
