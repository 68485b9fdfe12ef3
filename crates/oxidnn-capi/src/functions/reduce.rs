//! Reductions and selection.

use oxidnn::{KthValue, NanMode, Reduce, ReduceOp};

use super::prelude::*;

#[derive(Clone, Copy, Hash)]
pub struct ReduceDescriptor {
    op: ReduceTensorOp,
    compute_type: DataType,
    nans: NanPropagation,
    indices: ReduceTensorIndices,
    indices_type: IndicesType,
}

objects! { ReduceDescriptor: "miopenReduceTensorDescriptor" }

impl ReduceDescriptor {
    fn is_extreme(&self) -> bool {
        matches!(self.op, ReduceTensorOp::MIN | ReduceTensorOp::MAX | ReduceTensorOp::AMAX)
    }

    fn indices(&self, c: &TensorDesc) -> Result<Option<TensorDesc>> {
        let dtype = match self.indices_type {
            _ if !self.is_extreme() || self.indices == ReduceTensorIndices::NO_INDICES => return Ok(None),
            IndicesType::_32BIT_INDICES => DType::I32,
            IndicesType::_64BIT_INDICES => DType::I64,
            _ => return Err(not_implemented("an index of fewer than 32 bits")),
        };
        Ok(Some(TensorDesc::new(dtype, c.shape())?))
    }

    fn indices_bytes(&self, c: &TensorDesc) -> Result<usize> {
        Ok(self.indices(c)?.map_or(0, |indices| indices.span_bytes()))
    }

    fn plan<'a>(
        &self,
        handle: &'a Handle,
        a: (TensorDesc, Data),
        c: (TensorDesc, DataMut),
        at: DataMut,
    ) -> Result<Ready<'a>> {
        let call = handle.call().input("x", a.0, a.1).update("y", c.0, c.1);
        let indices = self.indices(&c.0)?;
        call.when(indices.is_some(), |call| call.output("indices", indices, at)).plan(self, |t, desc| {
            use ReduceOp::*;
            let x = &t["x"];
            let y = &t["y"];
            require(x.rank() == y.rank(), "the rank of c", x.rank(), y.rank())?;
            let axes = Vec::from_iter((0..y.rank()).filter(|&axis| y.shape()[axis] == 1));
            let op = [Sum, Product, Min, Max, MaxAbs, Mean, Norm1, Norm2][desc.op as usize];
            let skips_nans = desc.is_extreme() && desc.nans == NanPropagation::NOT_PROPAGATE_NAN;
            let reduce = Reduce::new(x, &axes, op)?.output(y)?.nan_mode(nan_mode(skips_nans));
            Ok(t.get("indices").into_iter().try_fold(reduce, Reduce::indices)?.forward()?)
        })
    }
}

fn nan_mode(skips: bool) -> NanMode {
    if skips { NanMode::Ignore } else { NanMode::Propagate }
}

/// The result `name` with the reduced axis in it, whether or not C kept that.
fn keeping_axis(t: &Tensors, name: &str, axis: usize) -> Result<TensorDesc> {
    let mut shape = t["x"].shape().to_vec();
    shape[axis] = 1;
    t[name].reshaped(name, &shape)
}

exported! {
    /// Makes a descriptor of a sum.
    fn miopenCreateReduceTensorDescriptor(desc: Out<Ptr<ReduceDescriptor>>) {
        desc.create(ReduceDescriptor {
            op: ReduceTensorOp::ADD,
            compute_type: DataType::Float,
            nans: NanPropagation::NOT_PROPAGATE_NAN,
            indices: ReduceTensorIndices::NO_INDICES,
            indices_type: IndicesType::_32BIT_INDICES,
        })
    }

    /// Frees it.
    fn miopenDestroyReduceTensorDescriptor(desc: Option<Owned<ReduceDescriptor>>) {
        Ok(())
    }

    /// Sets the reduction. Sums are at least fp32 whatever the compute type.
    fn miopenSetReduceTensorDescriptor(
        desc: &mut ReduceDescriptor, op: ReduceTensorOp, compute_type: DataType, nans: NanPropagation,
        indices: ReduceTensorIndices, indices_type: IndicesType,
    ) {
        *desc = ReduceDescriptor { op, compute_type, nans, indices, indices_type };
        Ok(())
    }

    /// What was set.
    fn miopenGetReduceTensorDescriptor(
        desc: &ReduceDescriptor, op: Out<ReduceTensorOp>, compute_type: Out<DataType>, nans: Out<NanPropagation>,
        indices: Out<ReduceTensorIndices>, indices_type: Out<IndicesType>,
    ) {
        op.set(desc.op)?;
        compute_type.set(desc.compute_type)?;
        nans.set(desc.nans)?;
        indices.set(desc.indices)?;
        indices_type.set(desc.indices_type)
    }

    /// The size of the indices, or zero if there are none.
    fn miopenGetReductionIndicesSize(
        handle: &Handle, desc: &ReduceDescriptor, a_desc: Tensor, c_desc: Tensor, bytes: Out<usize>,
    ) {
        bytes.set(desc.indices_bytes(&c_desc)?)
    }

    /// The workspace size.
    fn miopenGetReductionWorkspaceSize(
        handle: &Handle, desc: &ReduceDescriptor, a_desc: Tensor, c_desc: Tensor, bytes: Out<usize>,
    ) {
        bytes.set(desc.plan(handle, (a_desc, Data::UNBOUND), (c_desc, Data::UNBOUND), Data::UNBOUND)?.workspace_bytes())
    }

    /// c = alpha reduce(a) + beta c, over the axes where c has the length 1. For fp64, alpha and beta are doubles.
    fn miopenReduceTensor(
        handle: &Handle, desc: &ReduceDescriptor, indices: DataMut, indices_bytes: usize, workspace: DataMut,
        workspace_bytes: usize, alpha: Factor, a_desc: Tensor, a: Data, beta: Factor, c_desc: Tensor, c: DataMut,
    ) {
        require_room("the indices", indices_bytes, desc.indices_bytes(&c_desc)?)?;
        // SAFETY: they are doubles for fp64.
        let value = |it: Factor| if a_desc.dtype() == DType::F64 { unsafe { it.get_double() } } else { it.get() };
        let ready = desc.plan(handle, (a_desc, a), (c_desc, c), indices)?;
        ready.blend(value(alpha), value(beta)).launch_in(workspace, workspace_bytes)
    }

    /// Zero: the call uses the handle's scratch.
    fn miopenGetReduceCalculationWorkspaceSize(
        handle: &Handle, x_desc: Tensor, axis: i32, op: ReduceCalculationOp, y_desc: Tensor, bytes: Out<usize>,
    ) {
        bytes.set(0)
    }

    /// The sum or the product along an axis. As in MIOpen, a sum that "propagates" NaN counts it as zero.
    fn miopenReduceCalculationForward(
        handle: &Handle, nans: ReduceCalculationNanPropagation, workspace: DataMut, workspace_bytes: usize,
        x_desc: Tensor, x: Data, axis: i32, op: ReduceCalculationOp, y_desc: Tensor, y: DataMut,
    ) {
        let call = handle.call().input("x", x_desc, x).output("y", y_desc, y);
        call.run(&(axis_of(&x_desc, axis)?, op, nans), |t, &(axis, op, nans)| {
            let is_sum = op == ReduceCalculationOp::SUM;
            let reduce = Reduce::new(&t["x"], &[axis], if is_sum { ReduceOp::Sum } else { ReduceOp::Product })?;
            let nans = nan_mode(is_sum && nans == ReduceCalculationNanPropagation::PROPAGATE_NAN);
            Ok(reduce.output(&keeping_axis(t, "y", axis)?)?.nan_mode(nans).forward()?)
        })
    }

    /// Where the extreme along an axis first occurs, and for MIN and MAX also its value.
    fn miopenReduceExtremeForward(
        handle: &Handle, x_desc: Tensor, x: Data, axis: i32, op: ReduceExtremeOp, y_desc: MaybeTensor, y: DataMut,
        indices_desc: Tensor, indices: DataMut,
    ) {
        use ReduceExtremeOp::{ARGMIN, MAX, MIN};
        let has_values = matches!(op, MIN | MAX);
        require(y_desc.is_some() || !has_values, "y_desc", "set for MIN and MAX", "none")?;
        let call = handle.call().input("x", x_desc, x).output("indices", indices_desc, indices);
        let call = call.when(has_values, |call| call.output("y", y_desc, y));
        call.run(&(axis_of(&x_desc, axis)?, matches!(op, ARGMIN | MIN)), |t, &(axis, is_min)| {
            let reduce = Reduce::new(&t["x"], &[axis], if is_min { ReduceOp::Min } else { ReduceOp::Max })?;
            let reduce = reduce.indices(&keeping_axis(t, "indices", axis)?)?;
            match t.has("y") {
                true => Ok(reduce.output(&keeping_axis(t, "y", axis)?)?.forward()?),
                false => Ok(reduce.forward_indices()?),
            }
        })
    }

    /// The k-th smallest along an axis, with k from 1, and the first place that holds it.
    fn miopenKthvalueForward(
        handle: &Handle, x_desc: Tensor, x: Data, y_desc: Tensor, y: DataMut, indices_desc: Tensor,
        indices: ArrayMut<usize>, k: usize, axis: i32 = "-1", keep_axis: bool = "false",
    ) {
        let call = handle.call().input("x", x_desc, x).output("y", y_desc, y);
        let call = call.output("indices", indices_desc.retyped(DType::I64)?, indices.data());
        call.run(&(axis_of(&x_desc, axis)?, k), |t, &(axis, k)| {
            let y = keeping_axis(t, "y", axis)?;
            let indices = keeping_axis(t, "indices", axis)?;
            Ok(KthValue::new(&t["x"], axis, k)?.output(&y)?.indices(&indices)?.forward()?)
        })
    }
}
