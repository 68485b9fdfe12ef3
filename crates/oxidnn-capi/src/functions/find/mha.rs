//! Multi-head attention, which MIOpen has only as a Find 2.0 problem.
//!
//! Its interface was made for fp8: every tensor comes with scales in device memory, and with its largest magnitude. Attention
//! is linear in all but the scores, so the scales fold into one factor for the scores and one for each result.

use oxidnn::{Attention, Operation, Reduce, ReduceOp};
use serde::{Deserialize, Serialize};

use super::Bound;
use crate::functions::prelude::{TensorArgumentId as Id, *};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct MhaDescriptor {
    scale: f32,
}

objects! { MhaDescriptor: "miopenMhaDescriptor" }

#[derive(Clone, Copy, Default, Hash)]
struct Settings {
    is_backward: bool,
    is_causal: bool,
    drops: bool,
}

fn build(t: &Tensors, settings: &Settings) -> Result<Operation> {
    let mut layer = Attention::new(&t["q"], &t["k"], &t["v"])?.output(&t["y"])?.causal(settings.is_causal);
    if let Some(bias) = t.get("bias") {
        layer = layer.bias(bias);
    }
    if settings.drops {
        layer = layer.dropout(0.0)?;
    }
    Ok(match settings.is_backward {
        true => layer.output_gradient(&t["dy"]).input_gradients(&t["dq"], &t["dk"], &t["dv"]).backward()?,
        false if t.has("lse") => layer.max_score(true).training()?,
        false => layer.forward()?,
    })
}

/// One pass.
pub(super) struct Mha<'a, 'b> {
    pub handle: &'a Handle,
    pub bound: Bound<'b>,
    pub desc: MhaDescriptor,
}

impl<'a> Mha<'a, '_> {
    /// The plan for the described tensors, without a mask or dropout, which only a run tells of.
    pub fn plan(&self) -> Result<Ready<'a>> {
        let is_backward = self.bound.is_backward();
        self.call(self.bound.output(Id::TensorMhaO)?)?.plan(&Settings { is_backward, ..Default::default() }, build)
    }

    /// A call with every tensor but the statistics.
    fn call(&self, (y_desc, y): (TensorDesc, DataMut)) -> Result<Call<'a>> {
        use Id::*;
        let mut inputs = vec![("q", TensorMhaQ), ("k", TensorMhaK), ("v", TensorMhaV)];
        inputs.extend(self.has(TensorMhaBias).then_some(("bias", TensorMhaBias)));
        let mut call = self.handle.call();
        if self.bound.is_backward() {
            inputs.push(("dy", TensorMhaDO));
            call = call.input("y", y_desc, y);
            for (name, id) in [("dq", TensorMhaDQ), ("dk", TensorMhaDK), ("dv", TensorMhaDV)] {
                call = self.bound.output(id).map(|(desc, data)| call.output(name, desc, data))?;
            }
        } else {
            call = call.output("y", y_desc, y);
        }
        inputs
            .into_iter()
            .try_fold(call, |call, (name, id)| self.bound.input(id).map(|(desc, data)| call.input(name, desc, data)))
    }

    /// Whether the run gives this tensor.
    fn has(&self, id: Id) -> bool {
        self.bound.given(id).is_some_and(|given| !given.data.is_null())
    }

    fn download<T: Copy + From<u8>>(&self, id: Id, count: usize) -> Result<Vec<T>> {
        self.handle.download(&format!("miopen{id:?}"), self.bound.data(id).read_only(), count)
    }

    fn upload(&self, id: Id, values: &[f32]) -> Result {
        if !self.has(id) || values.is_empty() {
            return Ok(());
        }
        self.handle.upload(&format!("miopen{id:?}"), self.bound.data(id), values)
    }

    /// The one value of a tensor, or `absent` if the run leaves it out.
    fn value<T: Copy + From<u8>>(&self, id: Id, absent: u8) -> Result<T> {
        Ok(if self.has(id) { self.download(id, 1)?[0] } else { absent.into() })
    }

    /// The product of some scales.
    fn factor(&self, ids: &[Id]) -> Result<f64> {
        ids.iter().try_fold(1.0, |product, &id| {
            let scale: f32 = self.value(id, 1)?;
            require(scale.is_normal(), format_args!("miopen{id:?}"), "finite and not zero", scale)?;
            Ok(product * f64::from(scale))
        })
    }

    /// M and ZInv as the operation sees them: one fp32 value for each query.
    fn statistics_desc(&self) -> Result<TensorDesc> {
        let (q, _) = self.bound.input(Id::TensorMhaQ)?;
        let ours = TensorDesc::new(DType::F32, &q.shape()[..q.rank().min(3)])?;
        for id in [Id::TensorMhaM, Id::TensorMhaZInv] {
            let name = format!("miopen{id:?}");
            require(self.has(id), &name, "given, for the backward pass or with the other statistics", "nothing")?;
            let (theirs, _) = self.bound.input(id)?;
            let fits = theirs.reshaped(&name, ours.shape())?.lies_like(&ours);
            require(fits, &name, "a packed fp32 tensor with a value for each query", theirs)?;
        }
        Ok(ours)
    }

    /// Adds the scalars, and plans.
    fn prepare<'c>(&self, call: Call<'c>) -> Result<Ready<'c>> {
        use Id::*;
        let mask: u32 = self.value(TensorMhaMask, 0)?;
        require(mask <= MhaMask::Causal as u32, "miopenTensorMhaMask", "a miopenMhaMask_t", mask)?;
        let rate: f32 = self.value(TensorMhaDropoutProbability, 0)?;
        require((0.0..=1.0).contains(&rate), "miopenTensorMhaDropoutProbability", "from 0 to 1", rate)?;
        let settings = Settings { is_backward: self.bound.is_backward(), is_causal: mask != 0, drops: rate != 0.0 };
        let scale = f64::from(self.desc.scale) * self.factor(&[TensorMhaDescaleQ, TensorMhaDescaleK])?;
        let mut call = call.scalar("scale", scale);
        if settings.drops {
            call = call.scalar("rate", rate).integer("seed", self.value(TensorMhaDropoutSeed, 0)?);
            call = call.integer("offset", self.value(TensorMhaDropoutOffset, 0)?);
        }
        call.plan(&settings, build)
    }

    pub fn run(&self, workspace: DataMut, bytes: usize) -> Result {
        if self.bound.is_backward() { self.backward(workspace, bytes) } else { self.forward(workspace, bytes) }
    }

    fn forward(&self, workspace: DataMut, bytes: usize) -> Result {
        use Id::*;
        let factor = self.factor(&[TensorMhaScaleS, TensorMhaDescaleS, TensorMhaDescaleV])?;
        let scale = self.factor(&[TensorMhaScaleO])?;
        let mut call = self.call(self.bound.output(TensorMhaO)?)?;
        let has_statistics = [TensorMhaM, TensorMhaZInv, TensorMhaAmaxS].into_iter().any(|id| self.has(id));
        let statistics = has_statistics.then(|| self.statistics_desc()).transpose()?;
        if let Some(desc) = statistics {
            call = call.output("max_score", desc, self.bound.data(TensorMhaM));
            call = call.output("lse", desc, self.bound.data(TensorMhaZInv));
        }
        self.prepare(call)?.launch_with(workspace, bytes)?;
        self.finish([TensorMhaO, TensorMhaAmaxO], factor, scale)?;

        let Some(desc) = statistics else { return Ok(()) };
        // ZInv is the weight of a row's largest score.
        let mut weights: Vec<f32> = self.download(TensorMhaM, desc.len())?;
        for (weight, lse) in weights.iter_mut().zip(self.download::<f32>(TensorMhaZInv, desc.len())?) {
            *weight = if lse == f32::NEG_INFINITY { 0.0 } else { (*weight - lse).exp() };
        }
        self.upload(TensorMhaZInv, &weights)?;
        self.upload(TensorMhaAmaxS, &[weights.into_iter().fold(0.0, f32::max)])
    }

    fn backward(&self, workspace: DataMut, bytes: usize) -> Result {
        use Id::*;
        let desc = self.statistics_desc()?;
        let mut lse: Vec<f32> = self.download(TensorMhaM, desc.len())?;
        for (lse, weight) in lse.iter_mut().zip(self.download::<f32>(TensorMhaZInv, desc.len())?) {
            *lse = if weight == 0.0 { f32::NEG_INFINITY } else { *lse - weight.ln() };
        }
        let of_scores = self.factor(&[TensorMhaDescaleDO, TensorMhaDescaleV, TensorMhaScaleDS, TensorMhaDescaleDS])?;
        let of_values = self.factor(&[TensorMhaDescaleDO, TensorMhaScaleS, TensorMhaDescaleS])?;
        let results = [
            ([TensorMhaDQ, TensorMhaAmaxDQ], of_scores / self.factor(&[TensorMhaDescaleQ])?, TensorMhaScaleDQ),
            ([TensorMhaDK, TensorMhaAmaxDK], of_scores / self.factor(&[TensorMhaDescaleK])?, TensorMhaScaleDK),
            ([TensorMhaDV, TensorMhaAmaxDV], of_values, TensorMhaScaleDV),
        ];
        let scales = results.iter().map(|&(_, _, id)| self.factor(&[id])).collect::<Result<Vec<_>>>()?;

        // O must be in the units of V. If it is not, a copy that is waits in dQ, and the launch stages that.
        let ratio = self.factor(&[TensorMhaDescaleO])? / self.factor(&[TensorMhaDescaleV])?;
        let given = self.bound.output(TensorMhaO)?;
        let y = if ratio == 1.0 { given } else { self.bound.output(TensorMhaDQ)? };
        if y.0.shape() != given.0.shape() {
            return Err(not_implemented("different scales for O and V, when O and Q differ in shape"));
        }
        let ready = self.prepare(self.call(y)?.host_input("lse", desc, &lse))?;
        if ratio != 1.0 {
            ready.check()?;
            let call = self.handle.call().input("x", given.0, given.1).output("y", y.0, y.1).blend(ratio, 0.0);
            call.run(&(), |t, _| Ok(Operation::transform(&t["x"], &t["y"])?))?;
        }
        ready.launch_with(workspace, bytes)?;
        for ((ids, factor, _), scale) in results.into_iter().zip(scales) {
            self.finish(ids, factor, scale)?;
        }
        // The scores' gradients are never stored.
        self.upload(TensorMhaAmaxDS, &[f32::NAN])
    }

    /// Records the largest magnitude of `factor` times a result, and multiplies that result by `factor` and by `scale`.
    fn finish(&self, [result, amax]: [Id; 2], factor: f64, scale: f64) -> Result {
        let (desc, data) = self.bound.output(result)?;
        if self.has(amax) {
            let one = TensorDesc::new(DType::F32, &[1; 4])?;
            let call = self.handle.call().input("x", desc, data).output("y", one, self.bound.data(amax));
            call.blend(factor.abs(), 0.0).run(&(), |t, _| {
                Ok(Reduce::new(&t["x"], &[0, 1, 2, 3], ReduceOp::MaxAbs)?.output(&t["y"])?.forward()?)
            })?;
        }
        if factor * scale == 1.0 {
            return Ok(());
        }
        let call = self.handle.call().update("c", desc, data).scalar("value", factor * scale);
        call.run(&(), |t, _| Ok(Operation::scale(&t["c"])?))
    }
}

exported! {
    /// Makes a descriptor for a Find 2.0 problem, with a scale of 1.
    fn miopenCreateMhaDescriptor(desc: Out<Ptr<MhaDescriptor>>) {
        desc.create(MhaDescriptor { scale: 1.0 })
    }

    /// Frees it, which MIOpen has no function for.
    fn oxidnnDestroyMhaDescriptor(desc: Option<Owned<MhaDescriptor>>) {
        Ok(())
    }

    /// Sets what the products of Q and K are multiplied by.
    fn miopenSetMhaDescriptor(desc: &mut MhaDescriptor, scale: f32) {
        require(scale.is_finite(), "scale", "finite", scale)?;
        desc.scale = scale;
        Ok(())
    }

    /// What was set.
    fn miopenGetMhaDescriptor(desc: &MhaDescriptor, scale: Out<f32>) {
        scale.set(desc.scale)
    }
}
