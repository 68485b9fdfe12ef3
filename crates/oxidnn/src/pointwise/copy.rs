//! Copies between any strides and any types.

use oxidnn_core::tensor::{HostView, MAX_RANK};
use oxidnn_core::{memory, require};

use crate::view::Raw;
use crate::{DType, Element, Layout, Result, Tensor, TensorDesc, View, ViewMut, transform};

impl View<'_> {
    /// As [`Tensor::convert`].
    pub fn convert(&self, dtype: DType, layout: Layout) -> Result<Tensor> {
        let mut result = Tensor::for_result(self.device(), &TensorDesc::packed(dtype, self.shape(), layout)?)?;
        result.copy_from(*self)?;
        Ok(result)
    }

    /// As [`Tensor::cast`].
    pub fn cast(&self, dtype: DType) -> Result<Tensor> {
        self.convert(dtype, self.desc().layout())
    }

    /// As [`Tensor::contiguous`].
    pub fn contiguous(&self) -> Result<Tensor> {
        self.convert(self.dtype(), Layout::ChannelsFirst)
    }
}

impl Tensor {
    /// A packed copy with another type and layout. [`copy_from`](Self::copy_from) says how values are converted.
    ///
    /// ```
    /// use oxidnn::{DType, Device, Layout, Tensor, f16};
    ///
    /// let x = Tensor::from_slice(&Device::auto()?, &[1, 2, 2], &[1.0f32, 2.0, 3.0, 4.0])?;
    /// let mut y = x.convert(DType::F16, Layout::ChannelsLast)?;
    /// assert_eq!(y.desc().strides(), [4, 1, 2]);
    /// y.scale(0.5)?;
    /// assert_eq!(y.to_vec::<f16>()?, [0.5, 1.0, 1.5, 2.0].map(f16::from_f32));
    /// y.fill(7.0)?;
    /// assert_eq!(y.cast(DType::U8)?.to_vec::<u8>()?, [7; 4]);
    /// # Ok::<(), oxidnn::Error>(())
    /// ```
    pub fn convert(&self, dtype: DType, layout: Layout) -> Result<Self> {
        self.as_view().convert(dtype, layout)
    }

    /// A packed copy with another type, which is channels-last if this tensor is.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        self.as_view().cast(dtype)
    }

    /// A packed, row-major copy. It always copies.
    pub fn contiguous(&self) -> Result<Self> {
        self.as_view().contiguous()
    }

    /// Sets every element from `source`, which is on the same device, broadcasts to this shape, and may have any type.
    ///
    /// A float is rounded to the nearest value. An integer result is rounded to the nearest, ties to even, and saturates;
    /// NaN becomes 0. Conversions among fp32, fp16, bf16, int8 and uint8 run on the device, as do copies within any type.
    /// Every other conversion goes through the host, and so waits for a GPU.
    ///
    /// ```
    /// use oxidnn::{Device, Tensor};
    ///
    /// let device = Device::auto()?;
    /// let mut cache = Tensor::from_slice(&device, &[3, 2], &[0.0f32; 6])?;
    /// let row = Tensor::from_slice(&device, &[2], &[1u8, 2])?;
    /// cache.as_view_mut().narrow(0, 1..3)?.copy_from(&row)?;
    /// assert_eq!(cache.to_vec::<f32>()?, [0.0, 0.0, 1.0, 2.0, 1.0, 2.0]);
    /// # Ok::<(), oxidnn::Error>(())
    /// ```
    pub fn copy_from<'a>(&mut self, source: impl Into<View<'a>>) -> Result<()> {
        self.as_view_mut().copy_from(source)
    }

    /// Sets every element from host values in row-major order, which are converted as by [`copy_from`](Self::copy_from).
    pub fn copy_from_slice<T: Element>(&mut self, values: &[T]) -> Result<()> {
        self.as_view_mut().copy_from_slice(values)
    }
}

impl ViewMut<'_> {
    /// As [`Tensor::copy_from`].
    pub fn copy_from<'b>(&mut self, source: impl Into<View<'b>>) -> Result<()> {
        let source = source.into();
        let ours = self.device().core().name();
        let theirs = source.device().core().name();
        let expected = format_args!("that of the destination, {ours} (`to_device` moves a tensor)");
        require(theirs == ours, "the source's device", expected, theirs)?;
        require(!self.desc().may_overlap_itself(), "the destination", "free of overlap with itself", self.desc())?;
        let source = source.broadcast_to(self.shape())?;

        let has_kernel = |dtype: DType| dtype.is_common_float() || dtype.size() == 1;
        // A copy must keep the infinities of e5m2, which rounding to that type does not.
        let would_saturate = source.dtype() == DType::F8E5M2 && self.dtype() == DType::F8E5M2;
        if source.desc().same_elements(self.desc()) && self.desc().span_bytes() == self.desc().bytes() {
            self.copy_span(source)
        } else if has_kernel(source.dtype()) && has_kernel(self.dtype()) && !would_saturate {
            transform(source, self.reborrow())
        } else if source.dtype() != self.dtype() {
            self.copy_from(&convert_on_host(source, self.dtype())?)
        } else if self.desc().rank() < MAX_RANK {
            transform(View(as_bytes(source.0)?), ViewMut(as_bytes(self.0)?))
        } else {
            // There is no axis left for the bytes of an element.
            (0..self.shape()[0]).try_for_each(|at| self.reborrow().select(0, at)?.copy_from(source.select(0, at)?))
        }
    }

    /// As [`Tensor::copy_from_slice`].
    pub fn copy_from_slice<T: Element>(&mut self, values: &[T]) -> Result<()> {
        let device = self.device();
        let desc = TensorDesc::new(T::DTYPE, self.shape())?;
        require(values.len() == desc.len(), "the number of values", desc.len(), values.len())?;
        if device.is_gpu() {
            self.copy_from(&Tensor::from_memory(device, &desc, values)?)
        } else {
            self.copy_from(View::from_slice(device, &desc, values)?)
        }
    }
}

/// The same memory as uint8, with a last axis for the bytes of an element.
fn as_bytes(tensor: Raw) -> Result<Raw> {
    let size = tensor.desc.dtype().size();
    let axes = tensor.desc.axes().map(|(length, stride)| (length, stride * size));
    let (shape, strides): (Vec<_>, Vec<_>) = axes.chain([(size, 1)]).unzip();
    Ok(Raw { desc: TensorDesc::strided(DType::U8, &shape, &strides)?.aligned_to(tensor.address.0), ..tensor })
}

/// A row-major copy in another type.
fn convert_on_host(source: View, dtype: DType) -> Result<Tensor> {
    let packed = TensorDesc::new(source.dtype(), source.shape())?;
    // Words, so that the elements are aligned for any type.
    let mut words = memory::zeroed::<u64>(packed.bytes().div_ceil(size_of::<u64>()))?;
    source.read_row_major(&mut bytemuck::cast_slice_mut(&mut words)[..packed.bytes()])?;
    let values = HostView::new(packed, bytemuck::cast_slice(&words));

    let desc = packed.with_dtype(dtype)?;
    let mut bytes = memory::zeroed::<u8>(desc.bytes())?;
    for (index, element) in bytes.chunks_exact_mut(dtype.size()).enumerate() {
        match (source.dtype(), dtype) {
            // Only these two pairs have results that f64 cannot hold.
            (DType::I64, DType::U64) => element.copy_from_slice(&(words[index] as i64).max(0).to_ne_bytes()),
            (DType::U64, DType::I64) => element.copy_from_slice(&words[index].min(i64::MAX as u64).to_ne_bytes()),
            _ if dtype.is_float() => dtype.encode(values.get(index), element),
            _ => dtype.encode(values.get(index).round_ties_even(), element),
        }
    }
    Tensor::from_bytes(source.device(), &desc, &bytes)
}
