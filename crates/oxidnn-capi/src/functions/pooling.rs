//! Pooling.

use oxidnn::{IndexMode, Pool, PoolMode, PoolOptions};

use super::prelude::*;

#[derive(Hash)]
pub struct PoolingDescriptor {
    mode: PoolingMode,
    window: Vec<usize>,
    padding: Vec<usize>,
    stride: Vec<usize>,
    index_type: IndexType,
    index_mode: PoolingWorkspaceIndexMode,
}

objects! { PoolingDescriptor: "miopenPoolingDescriptor" }

impl PoolingDescriptor {
    fn new(mode: PoolingMode, [window, padding, stride]: [Vec<usize>; 3]) -> Result<Self> {
        let positive = !window.contains(&0) && !stride.contains(&0);
        require(positive, "the window and the stride", "at least 1", format_args!("{window:?} and {stride:?}"))?;
        use PoolingWorkspaceIndexMode::{Image, Mask};
        let index_mode = if window.len() == 3 { Image } else { Mask };
        Ok(Self { mode, window, padding, stride, index_type: IndexType::Uint8, index_mode })
    }

    fn options(&self, x: &TensorDesc) -> Result<PoolOptions> {
        require(!self.window.is_empty(), "the pooling descriptor", "set", "a new one")?;
        require(x.rank() == self.window.len() + 2, "the rank of x", self.window.len() + 2, x.rank())?;
        let mode = [PoolMode::Max, PoolMode::Average, PoolMode::AverageWithPadding][self.mode as usize];
        Ok(PoolOptions::new(mode, &*self.window).padding(&*self.padding).stride(&*self.stride))
    }

    /// The layer with every window that fits, and at least one.
    fn layer(&self, x: &TensorDesc) -> Result<Pool> {
        Ok(Pool::new(x, &self.options(x)?)?)
    }

    /// The layer between `x` and `y`, with the indices if the call has them. As in MIOpen, `y` sets the output's size.
    fn between(&self, t: &Tensors, x: &str, y: &str) -> Result<Pool> {
        let options = self.options(&t[x])?;
        require(t[y].rank() == t[x].rank(), format_args!("the rank of {y}"), t[x].rank(), t[y].rank())?;
        let pool = Pool::new(&t[x], &options.output_size(&t[y].shape()[2..]))?.output(&t[y])?;
        let Some(indices) = t.get("indices") else { return Ok(pool) };
        Ok(pool.indices(indices, [IndexMode::Window, IndexMode::Image][self.index_mode as usize])?)
    }

    /// What the workspace holds, if anything.
    fn indices(&self, y: &TensorDesc) -> Result<Option<TensorDesc>> {
        let dtype = [DType::U8, DType::U16, DType::U32, DType::U64][self.index_type as usize];
        Ok((self.mode == PoolingMode::Max).then(|| TensorDesc::new(dtype, y.shape())).transpose()?)
    }
}

exported! {
    /// Makes a descriptor, which must be set before it is used.
    fn miopenCreatePoolingDescriptor(desc: Out<Ptr<PoolingDescriptor>>) {
        desc.create(PoolingDescriptor::new(PoolingMode::Max, Default::default())?)
    }

    /// Frees it.
    fn miopenDestroyPoolingDescriptor(desc: Option<Owned<PoolingDescriptor>>) {
        Ok(())
    }

    /// Sets a window over two axes, and resets the indices to bytes that count within the window.
    fn miopenSet2dPoolingDescriptor(
        desc: &mut PoolingDescriptor, mode: PoolingMode, window_h: Count, window_w: Count, pad_h: Count, pad_w: Count,
        stride_h: Count, stride_w: Count,
    ) {
        let sizes = [[window_h, window_w], [pad_h, pad_w], [stride_h, stride_w]];
        *desc = PoolingDescriptor::new(mode, sizes.map(Vec::from))?;
        Ok(())
    }

    /// Likewise over one to three axes. With three, the indices count within the channel.
    fn miopenSetNdPoolingDescriptor(
        desc: &mut PoolingDescriptor, mode: PoolingMode, axes: Count, window: Array<Count>, padding: Array<Count>,
        stride: Array<Count>,
    ) {
        require((1..=3).contains(&axes), "axes", "from 1 to 3", axes)?;
        *desc = PoolingDescriptor::new(mode, [window.read(axes)?, padding.read(axes)?, stride.read(axes)?])?;
        Ok(())
    }

    /// What was set, for two axes.
    fn miopenGet2dPoolingDescriptor(
        desc: &PoolingDescriptor, mode: Out<PoolingMode>, window_h: Out<i32>, window_w: Out<i32>, pad_h: Out<i32>,
        pad_w: Out<i32>, stride_h: Out<i32>, stride_w: Out<i32>,
    ) {
        let sizes = [&*desc.window, &desc.padding, &desc.stride].concat();
        set_ints([window_h, window_w, pad_h, pad_w, stride_h, stride_w], &sizes)?;
        mode.set(desc.mode)
    }

    /// What was set, for up to so many axes. Any pointer may be null.
    fn miopenGetNdPoolingDescriptor(
        desc: &PoolingDescriptor, most_axes: Count, mode: Option<Out<PoolingMode>>, axes: Option<Out<i32>>,
        window: Option<Out<i32>>, padding: Option<Out<i32>>, stride: Option<Out<i32>>,
    ) {
        for (out, sizes) in [(window, &desc.window), (padding, &desc.padding), (stride, &desc.stride)] {
            out.set_all(ints(sizes)?.into_iter().take(most_axes))?;
        }
        axes.set(int(desc.window.len())?)?;
        mode.set(desc.mode)
    }

    /// Sets the type of a maximum's indices.
    fn miopenSetPoolingIndexType(desc: &mut PoolingDescriptor, index_type: IndexType) {
        desc.index_type = index_type;
        Ok(())
    }

    /// That type.
    fn miopenGetPoolingIndexType(desc: &PoolingDescriptor, index_type: Out<IndexType>) {
        index_type.set(desc.index_type)
    }

    /// Sets whether they count within the window or within the channel.
    fn miopenSetPoolingWorkSpaceIndexMode(desc: &mut PoolingDescriptor, mode: PoolingWorkspaceIndexMode) {
        desc.index_mode = mode;
        Ok(())
    }

    /// That mode.
    fn miopenGetPoolingWorkSpaceIndexMode(desc: &PoolingDescriptor, mode: Out<PoolingWorkspaceIndexMode>) {
        mode.set(desc.index_mode)
    }

    /// The lengths of y, for two spatial axes.
    fn miopenGetPoolingForwardOutputDim(
        desc: &PoolingDescriptor, x_desc: Tensor, n: Out<i32>, c: Out<i32>, h: Out<i32>, w: Out<i32>,
    ) {
        set_ints([n, c, h, w], desc.layer(&x_desc)?.output_desc().shape())
    }

    /// The lengths of y, which has the rank of x.
    fn miopenGetPoolingNdForwardOutputDim(desc: &PoolingDescriptor, x_desc: Tensor, rank: Count, lengths: Out<i32>) {
        require(rank == x_desc.rank(), "rank", x_desc.rank(), rank)?;
        lengths.set_all(ints(desc.layer(&x_desc)?.output_desc().shape())?)
    }

    /// The size of indices that are bytes.
    fn miopenPoolingGetWorkSpaceSize(y_desc: Tensor, bytes: Out<usize>) {
        bytes.set(y_desc.len())
    }

    /// The size of the descriptor's indices, or zero for a mean.
    fn miopenPoolingGetWorkSpaceSizeV2(desc: &PoolingDescriptor, y_desc: Tensor, bytes: Out<usize>) {
        bytes.set(desc.indices(&y_desc)?.map_or(0, |indices| indices.span_bytes()))
    }

    /// Pools x into the lengths that y has, whether more windows would fit or fewer. For a later gradient, a maximum
    /// writes its indices to the workspace, packed and channels first.
    fn miopenPoolingForward(
        handle: &Handle, desc: &PoolingDescriptor, alpha: Factor, x_desc: Tensor, x: Data, beta: Factor, y_desc: Tensor,
        y: DataMut, for_backward: bool, workspace: DataMut, workspace_bytes: usize,
    ) {
        alpha.require_plain(beta)?;
        let indices = if for_backward { desc.indices(&y_desc)? } else { None };
        require_room("the workspace", workspace_bytes, indices.map_or(0, |indices| indices.span_bytes()))?;
        let call = handle.call().input("x", x_desc, x).output("y", y_desc, y);
        call.when(indices.is_some(), |call| call.output("indices", indices, workspace))
            .run(desc, |t, desc| Ok(desc.between(t, "x", "y")?.forward()?))
    }

    /// Its gradient, from dy and those indices.
    fn miopenPoolingBackward(
        handle: &Handle, desc: &PoolingDescriptor, alpha: Factor, y_desc: Tensor, y: Data, dy_desc: Tensor, dy: Data,
        x_desc: Tensor, x: Data, beta: Factor, dx_desc: Tensor, dx: DataMut, workspace: DataMut,
    ) {
        alpha.require_plain(beta)?;
        let indices = desc.indices(&dy_desc)?;
        let call = handle.call().input("dy", dy_desc, dy).output("dx", dx_desc, dx);
        call.when(indices.is_some(), |call| call.input("indices", indices, workspace))
            .run(desc, |t, desc| Ok(desc.between(t, "dx", "dy")?.backward()?))
    }
}
