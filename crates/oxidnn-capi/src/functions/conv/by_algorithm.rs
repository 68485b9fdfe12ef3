//! Convolution by Find, and then a run with the algorithm that it named.

use super::{Convolution, ConvolutionDescriptor, Operands, Pass, UNBOUND, algorithm_of, build};
use crate::functions::prelude::*;

#[derive(Clone, Copy)]
#[repr(C)]
struct Performance {
    /// The enums of the three passes agree on the values that we use.
    algorithm: ConvAlgorithm,
    milliseconds: f32,
    workspace_bytes: usize,
}

plain_params! { Performance: "miopenConvAlgoPerf_t" }

/// What Find is asked for, and where its answer goes.
struct Search {
    most: usize,
    count: Out<i32>,
    results: Out<Performance>,
    workspace: (DataMut, usize),
    exhaustive: bool,
}

impl Search {
    /// Reports the best solution of each algorithm, and makes later runs with that algorithm take it.
    fn run(self, conv: &Convolution) -> Result {
        require(self.most > 0, "the number of results asked for", "at least 1", 0)?;
        let limit = if self.workspace.0.is_null() { 0 } else { self.workspace.1 };
        let call = conv.call(UNBOUND);
        let mut results = Vec::<Performance>::new();
        for found in conv.solutions(limit, self.exhaustive || conv.always_times())? {
            let algorithm = algorithm_of(found.solution.solver_id().into());
            if results.len() < self.most && results.iter().all(|known| known.algorithm != algorithm) {
                let choices = (&Choice::Algorithm(algorithm as u32), &Choice::exactly(&found.solution));
                call.pin(choices, &conv.settings, &build)?;
                let milliseconds = found.milliseconds;
                let workspace_bytes = found.solution.workspace_bytes();
                results.push(Performance { algorithm, milliseconds, workspace_bytes });
            }
        }
        self.count.set(int(results.len())?)?;
        self.results.set_all(results)
    }
}

fn run(conv: &Convolution, algorithm: u32, operands: Operands, blend: [Factor; 2], room: (DataMut, usize)) -> Result {
    let choice = conv.choice_for(algorithm, if room.0.is_null() { 0 } else { room.1 });
    conv.run(&choice, operands, blend.map(Factor::get), room)
}

fn report_range(conv: &Convolution, least: Out<usize>, most: Out<usize>) -> Result {
    let [least_bytes, most_bytes] = conv.workspace_range()?;
    least.set(least_bytes)?;
    most.set(most_bytes)
}

exported! {
    /// A workspace size that is enough for whatever Find or a run may choose.
    fn miopenConvolutionForwardGetWorkSpaceSize(
        handle: &Handle, w_desc: AnyTensor, x_desc: AnyTensor, conv: &ConvolutionDescriptor, y_desc: AnyTensor,
        bytes: Out<usize>,
    ) {
        bytes.set(Convolution::new(handle, conv, Pass::Forward, [x_desc, w_desc, y_desc]).most_workspace()?)
    }

    /// Lists the algorithms that fit the workspace, fastest first. It touches none of the buffers. Unless the search is
    /// exhaustive or the find mode asks for timing, the times are estimates.
    fn miopenFindConvolutionForwardAlgorithm(
        handle: &Handle, x_desc: AnyTensor, x: Data, w_desc: AnyTensor, w: Data, conv: &ConvolutionDescriptor,
        y_desc: AnyTensor, y: DataMut, most: Count, count: Out<i32>, results: Out<Performance>, workspace: DataMut,
        workspace_bytes: usize, exhaustive: bool,
    ) {
        Search { most, count, results, workspace: (workspace, workspace_bytes), exhaustive }
            .run(&Convolution::new(handle, conv, Pass::Forward, [x_desc, w_desc, y_desc]))
    }

    /// y = alpha conv(x, w) + beta y. Naming Winograd's algorithm allows it. With any other that no Find on this handle
    /// listed, the library chooses.
    fn miopenConvolutionForward(
        handle: &Handle, alpha: Factor, x_desc: AnyTensor, x: Data, w_desc: AnyTensor, w: Data,
        conv: &ConvolutionDescriptor, algorithm: ConvFwdAlgorithm, beta: Factor, y_desc: AnyTensor, y: DataMut,
        workspace: DataMut, workspace_bytes: usize,
    ) {
        let conv = Convolution::new(handle, conv, Pass::Forward, [x_desc, w_desc, y_desc]);
        run(&conv, algorithm as u32, ([x, w], y), [alpha, beta], (workspace, workspace_bytes))
    }

    /// The workspace size for the gradient of x.
    fn miopenConvolutionBackwardDataGetWorkSpaceSize(
        handle: &Handle, dy_desc: AnyTensor, w_desc: AnyTensor, conv: &ConvolutionDescriptor, dx_desc: AnyTensor,
        bytes: Out<usize>,
    ) {
        bytes.set(Convolution::new(handle, conv, Pass::Data, [dy_desc, w_desc, dx_desc]).most_workspace()?)
    }

    /// Find, for the gradient of x.
    fn miopenFindConvolutionBackwardDataAlgorithm(
        handle: &Handle, dy_desc: AnyTensor, dy: Data, w_desc: AnyTensor, w: Data, conv: &ConvolutionDescriptor,
        dx_desc: AnyTensor, dx: DataMut, most: Count, count: Out<i32>, results: Out<Performance>, workspace: DataMut,
        workspace_bytes: usize, exhaustive: bool,
    ) {
        Search { most, count, results, workspace: (workspace, workspace_bytes), exhaustive }
            .run(&Convolution::new(handle, conv, Pass::Data, [dy_desc, w_desc, dx_desc]))
    }

    /// dx = alpha gradient + beta dx
    fn miopenConvolutionBackwardData(
        handle: &Handle, alpha: Factor, dy_desc: AnyTensor, dy: Data, w_desc: AnyTensor, w: Data,
        conv: &ConvolutionDescriptor, algorithm: ConvBwdDataAlgorithm, beta: Factor, dx_desc: AnyTensor, dx: DataMut,
        workspace: DataMut, workspace_bytes: usize,
    ) {
        let conv = Convolution::new(handle, conv, Pass::Data, [dy_desc, w_desc, dx_desc]);
        run(&conv, algorithm as u32, ([dy, w], dx), [alpha, beta], (workspace, workspace_bytes))
    }

    /// The workspace size for the gradient of w.
    fn miopenConvolutionBackwardWeightsGetWorkSpaceSize(
        handle: &Handle, dy_desc: AnyTensor, x_desc: AnyTensor, conv: &ConvolutionDescriptor, dw_desc: AnyTensor,
        bytes: Out<usize>,
    ) {
        bytes.set(Convolution::new(handle, conv, Pass::Weights, [dy_desc, x_desc, dw_desc]).most_workspace()?)
    }

    /// Find, for the gradient of w.
    fn miopenFindConvolutionBackwardWeightsAlgorithm(
        handle: &Handle, dy_desc: AnyTensor, dy: Data, x_desc: AnyTensor, x: Data, conv: &ConvolutionDescriptor,
        dw_desc: AnyTensor, dw: DataMut, most: Count, count: Out<i32>, results: Out<Performance>, workspace: DataMut,
        workspace_bytes: usize, exhaustive: bool,
    ) {
        Search { most, count, results, workspace: (workspace, workspace_bytes), exhaustive }
            .run(&Convolution::new(handle, conv, Pass::Weights, [dy_desc, x_desc, dw_desc]))
    }

    /// dw = alpha gradient + beta dw
    fn miopenConvolutionBackwardWeights(
        handle: &Handle, alpha: Factor, dy_desc: AnyTensor, dy: Data, x_desc: AnyTensor, x: Data,
        conv: &ConvolutionDescriptor, algorithm: ConvBwdWeightsAlgorithm, beta: Factor, dw_desc: AnyTensor, dw: DataMut,
        workspace: DataMut, workspace_bytes: usize,
    ) {
        let conv = Convolution::new(handle, conv, Pass::Weights, [dy_desc, x_desc, dw_desc]);
        run(&conv, algorithm as u32, ([dy, x], dw), [alpha, beta], (workspace, workspace_bytes))
    }

    /// The least and the most workspace that any solution needs. MIOpen exports this for hipDNN.
    fn miopenConvolutionForwardGetWorkSpaceSizeRange(
        handle: &Handle, w_desc: AnyTensor, x_desc: AnyTensor, conv: &ConvolutionDescriptor, y_desc: AnyTensor,
        least: Out<usize>, most: Out<usize>,
    ) {
        report_range(&Convolution::new(handle, conv, Pass::Forward, [x_desc, w_desc, y_desc]), least, most)
    }

    /// Likewise for the data gradient.
    fn miopenConvolutionBackwardDataGetWorkSpaceSizeRange(
        handle: &Handle, dy_desc: AnyTensor, w_desc: AnyTensor, conv: &ConvolutionDescriptor, dx_desc: AnyTensor,
        least: Out<usize>, most: Out<usize>,
    ) {
        report_range(&Convolution::new(handle, conv, Pass::Data, [dy_desc, w_desc, dx_desc]), least, most)
    }

    /// Likewise for the weight gradient.
    fn miopenConvolutionBackwardWeightsGetWorkSpaceSizeRange(
        handle: &Handle, dy_desc: AnyTensor, x_desc: AnyTensor, conv: &ConvolutionDescriptor, dw_desc: AnyTensor,
        least: Out<usize>, most: Out<usize>,
    ) {
        report_range(&Convolution::new(handle, conv, Pass::Weights, [dy_desc, x_desc, dw_desc]), least, most)
    }
}
