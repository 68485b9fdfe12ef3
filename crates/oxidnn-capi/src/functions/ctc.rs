//! The CTC loss.

use oxidnn::{CtcInput, CtcLoss, Operation};

use super::prelude::*;

#[derive(Clone, Copy, Hash)]
pub struct CtcDescriptor {
    data_type: DataType,
    blank: usize,
    apply_softmax: bool,
}

objects! { CtcDescriptor: "miopenCTCLossDescriptor" }

/// A batch's labels and lengths, on the host and known to be valid.
struct Transcripts {
    /// Padded, as `longest` is rounded up, so that batches of similar sizes share a plan.
    labels: Vec<i32>,
    longest: usize,
    label_lengths: Vec<i32>,
    input_lengths: Vec<i32>,
}

impl Transcripts {
    fn fetch(handle: &Handle, x: &TensorDesc, [labels, label_lengths, input_lengths]: [Array<i32>; 3]) -> Result<Self> {
        let &[steps, samples, classes] = x.shape() else { return Err(bad("the rank of x", 3, x.rank())) };
        require((steps + 8) * samples < 1 << 31, "the steps times the samples", "below 2^31", x)?;
        let label_lengths: Vec<i32> = handle.download("label_lengths", label_lengths.data(), samples)?;
        let input_lengths: Vec<i32> = handle.download("input_lengths", input_lengths.data(), samples)?;
        for (name, lengths) in [("a label length", &label_lengths), ("an input length", &input_lengths)] {
            let stray = lengths.iter().find(|&&length| !usize::try_from(length).is_ok_and(|length| length <= steps));
            stray.map_or(Ok(()), |length| Err(bad(name, format_args!("from 0 to the {steps} steps"), length)))?;
        }

        let total = label_lengths.iter().map(|&length| length as usize).sum();
        let labels: Vec<i32> = handle.download("labels", labels.data(), total)?;
        let stray = labels.iter().find(|&&label| !usize::try_from(label).is_ok_and(|label| label < classes));
        stray.map_or(Ok(()), |label| Err(bad("a label", format_args!("one of the {classes} classes"), label)))?;
        let mut rest = &*labels;
        for (sample, (&count, &length)) in label_lengths.iter().zip(&input_lengths).enumerate() {
            let own = rest.split_off(..count as usize).unwrap_or_default();
            let needed = own.len() + own.windows(2).filter(|pair| pair[0] == pair[1]).count();
            let expected = format_args!("at least {needed}, for its labels and a blank between repeats");
            require(needed <= length as usize, format_args!("the input length of sample {sample}"), expected, length)?;
        }

        let longest = label_lengths.iter().fold(1, |longest, &length| longest.max(length as usize)).next_multiple_of(8);
        let labels = crate::failure::padded(labels, samples * longest, 0)?;
        Ok(Self { labels, longest, label_lengths, input_lengths })
    }

    fn plan<'a>(&'a self, call: Call<'a>, desc: &CtcDescriptor) -> Result<Ready<'a>> {
        let mut call = call.optional_output("status", None, Data::NULL);
        for (name, values) in
            [("labels", &self.labels), ("label_lengths", &self.label_lengths), ("input_lengths", &self.input_lengths)]
        {
            call = call.host_input(name, TensorDesc::new(DType::I32, &[values.len()])?, values);
        }
        call.plan(&(*desc, self.longest), build)
    }
}

fn build(t: &Tensors, (desc, longest): &(CtcDescriptor, usize)) -> Result<Operation> {
    let input = if desc.apply_softmax { CtcInput::Logits } else { CtcInput::LogProbabilities };
    let loss = CtcLoss::new(&t["x"], &t["labels"], &t["input_lengths"], &t["label_lengths"])?;
    Ok(loss.input(input).blank(desc.blank).longest_label(*longest).input_gradient(&t["dx"]).forward_with_gradient()?)
}

exported! {
    /// Makes a descriptor for fp32 logits whose blank is class 0.
    fn miopenCreateCTCLossDescriptor(desc: Out<Ptr<CtcDescriptor>>) {
        desc.create(CtcDescriptor { data_type: DataType::Float, blank: 0, apply_softmax: true })
    }

    /// Frees it.
    fn miopenDestroyCTCLossDescriptor(desc: Option<Owned<CtcDescriptor>>) {
        Ok(())
    }

    /// Sets the blank, and whether the input holds logits rather than log probabilities.
    fn miopenSetCTCLossDescriptor(desc: &mut CtcDescriptor, data_type: DataType, blank: Count, apply_softmax: bool) {
        *desc = CtcDescriptor { data_type, blank, apply_softmax };
        Ok(())
    }

    /// What was set. Any pointer may be null.
    fn miopenGetCTCLossDescriptor(
        desc: &CtcDescriptor, data_type: Option<Out<DataType>>, blank: Option<Out<i32>>,
        apply_softmax: Option<Out<bool>>,
    ) {
        blank.set(int(desc.blank)?)?;
        data_type.set(desc.data_type)?;
        apply_softmax.set(desc.apply_softmax)
    }

    /// The workspace size for these labels and lengths.
    fn miopenGetCTCLossWorkspaceSize(
        handle: &Handle, x_desc: Tensor, dx_desc: Tensor, labels: Array<i32>, label_lengths: Array<i32>,
        input_lengths: Array<i32>, algorithm: CTCLossAlgo, desc: &CtcDescriptor, bytes: Out<usize>,
    ) {
        let transcripts = Transcripts::fetch(handle, &x_desc, [labels, label_lengths, input_lengths])?;
        let call = handle.call().input("x", x_desc, <Data>::UNBOUND).output("dx", dx_desc, Data::UNBOUND);
        bytes.set(transcripts.plan(call.output("y", None, Data::UNBOUND), desc)?.workspace_bytes())
    }

    /// Each sample's loss, and its gradient with respect to x, which is [steps, samples, classes]. The labels and the
    /// lengths may be on the host or on the device. From there they are fetched, which waits for the stream.
    fn miopenCTCLoss(
        handle: &Handle, x_desc: Tensor, x: Data, labels: Array<i32>, label_lengths: Array<i32>,
        input_lengths: Array<i32>, losses: DataMut, dx_desc: Tensor, dx: DataMut, algorithm: CTCLossAlgo,
        desc: &CtcDescriptor, workspace: DataMut, workspace_bytes: usize,
    ) {
        let transcripts = Transcripts::fetch(handle, &x_desc, [labels, label_lengths, input_lengths])?;
        let call = handle.call().input("x", x_desc, x).output("dx", dx_desc, dx).output("y", None, losses);
        transcripts.plan(call, desc)?.launch_in(workspace, workspace_bytes)
    }
}
