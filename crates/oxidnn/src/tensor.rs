//! Tensors that own their memory.

use std::fmt;

use oxidnn_core::device::Buffer;
use oxidnn_core::require;

use crate::view::Raw;
use crate::{DType, Device, Element, Result, TensorDesc, View, ViewMut};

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
        Self::from_bytes(device, desc, bytemuck::cast_slice(data))
    }

    /// A copy of `bytes`, which have the type and the layout of `desc`, in the host's byte order and at any alignment.
    pub fn from_bytes(device: &Device, desc: &TensorDesc, bytes: &[u8]) -> Result<Self> {
        let expected = format_args!("{}, for {desc}", desc.span_bytes());
        require(bytes.len() == desc.span_bytes(), "the number of bytes", expected, bytes.len())?;
        let buffer = Buffer::uninitialized(&device.stream().0, bytes.len())?;
        // SAFETY: exactly the new buffer.
        unsafe { device.stream().0.upload(buffer.address(), bytes)? };
        Ok(Self::over(device, desc, buffer))
    }

    /// A copy with the same strides. A tensor is not `Clone`, because a copy can run out of memory.
    pub fn try_clone(&self) -> Result<Self> {
        self.to_device(&self.device)
    }

    /// A copy with the same strides on any device. One between two devices goes through the host, and waits.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        if device.core().name() != self.device.core().name() {
            return self.as_view().with_host_span(|bytes| Self::from_bytes(device, &self.desc, bytes))?;
        }
        let mut copy =
            Self::over(device, &self.desc, Buffer::uninitialized(&device.stream().0, self.desc.span_bytes())?);
        copy.as_view_mut().copy_span(self.as_view())?;
        Ok(copy)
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

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.desc.dtype()
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The elements in row-major order, whatever the strides. It waits for the work that writes them.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        View::from(self).to_vec()
    }

    /// The bytes of those elements, in the host's byte order.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.as_view().to_bytes()
    }

    /// The whole tensor, to read.
    pub fn as_view(&self) -> View<'_> {
        self.into()
    }

    /// The whole tensor, to write. [`ViewMut::narrow`] and its kin choose a part of that.
    pub fn as_view_mut(&mut self) -> ViewMut<'_> {
        self.into()
    }

    /// As [`reshape`](Self::reshape), and the result owns the memory.
    pub fn into_reshaped(self, shape: &[usize]) -> Result<Self> {
        Ok(Self { desc: self.raw().reshape(shape)?.desc, ..self })
    }

    /// As [`permute`](Self::permute), and the result owns the memory.
    pub fn into_permuted(self, order: &[usize]) -> Result<Self> {
        Ok(Self { desc: self.raw().permute(order)?.desc, ..self })
    }

    /// Another tensor in this one's memory, with any strides, starting `offset` elements in.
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
