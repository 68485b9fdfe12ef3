//! Concatenation, and the gradient of indexing.

use oxidnn::{Cat, GetItem, Operation, Selection};

use super::prelude::*;

/// An axis, a start, an end and a step.
type Slice = [usize; 4];

fn scatter(t: &Tensors, (axes, slices): &(Vec<usize>, Vec<Slice>)) -> Result<Operation> {
    let mut selection = Selection::new();
    for &[axis, start, end, step] in slices {
        let length = t["dx"].shape().get(axis).copied().unwrap_or(end);
        selection = selection.slice(axis, start..end.min(length), step);
    }
    for (number, &axis) in axes.iter().enumerate() {
        selection = selection.index(axis, &t[&*format!("index{number}")]);
    }
    let indexing = GetItem::new(&t["dx"], &selection)?;
    let dy = t["dy"].reshaped("dy", indexing.output_desc().shape())?;
    Ok(indexing.output(&dy)?.backward()?)
}

exported! {
    /// Joins up to 1024 tensors along an axis.
    fn miopenCatForward(
        handle: &Handle, count: Count, x_descs: Array<Tensor>, xs: Array<Data>, y_desc: Tensor, y: DataMut, axis: i32,
    ) {
        let mut call = handle.call().output("y", y_desc, y);
        for (number, (desc, x)) in x_descs.each(count).zip(xs.each(count)).enumerate() {
            call = call.input(format!("x{number}"), desc?, x?);
        }
        call.run(&(count, axis_of(&y_desc, axis)?), |t, &(count, axis)| {
            let parts = Vec::from_iter((0..count).map(|number| t[&*format!("x{number}")]));
            Ok(Cat::new(&parts, axis)?.output(&t["y"])?.forward()?)
        })
    }

    /// Zero: the call uses the handle's scratch.
    fn miopenGetGetitemWorkspaceSize(handle: &Handle, index_count: u32, index_descs: Array<Tensor>, bytes: Out<usize>) {
        index_descs.read(index_count as usize)?;
        bytes.set(0)
    }

    /// Overwrites dx with the gradient of x[indices and slices]. Each slice is an axis, a start, an end and a step. The
    /// first element of error ends up non-zero if any index is out of range, and the others zero.
    fn miopenGetitemBackward(
        handle: &Handle, workspace: DataMut, workspace_bytes: usize, dy_desc: Tensor, dy: Data, index_count: u32,
        index_descs: Array<Tensor>, indices: Array<Data>, dx_desc: Tensor, dx: DataMut, error_desc: MaybeTensor,
        error: DataMut, axis_count: u32, axes: Array<Count>, slice_count: u32, slices: Array<Count>, offset: u32,
    ) {
        require(axis_count == index_count, "axis_count", format_args!("the index count, {index_count}"), axis_count)?;
        if offset != 0 {
            return Err(not_implemented("an offset, for which a slice's start serves,"));
        }
        let count = index_count as usize;
        let axes = axes.read(count)?;
        let descs = index_descs.read(count)?;
        let data = indices.read(count)?;
        let mut order = Vec::from_iter(0..count);
        order.sort_by_key(|&index| axes[index]);
        let mut call = handle.call().input("dy", dy_desc, dy).output("dx", dx_desc, dx);
        for (number, &index) in order.iter().enumerate() {
            call = call.input(format!("index{number}"), descs[index], data[index]);
        }
        let axes = Vec::from_iter(order.iter().map(|&index| axes[index]));
        let ready = call.plan(&(axes, slices.read(4 * slice_count as usize)?.as_chunks().0.to_vec()), scatter)?;

        let Some(slots) = error_desc.filter(|desc| !error.is_null() && !desc.is_empty()) else {
            return ready.optional_output("status", None, Data::NULL).launch();
        };
        require(slots.dtype() == DType::I32 && slots.is_row_major(), "error", "packed int32", slots)?;
        let ready = ready.update("status", None, error);
        ready.check()?;
        handle.upload("error", error, &vec![0i32; count.clamp(1, slots.len())])?;
        ready.launch()
    }
}
