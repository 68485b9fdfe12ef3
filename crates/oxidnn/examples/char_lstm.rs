//! Trains a small LSTM to predict the next character of a text, and then lets it write.
//!
//! `cargo run --release --example char_lstm`. oxidnn runs the recurrent layer on the best device. The output layer, the
//! loss and the optimiser are plain loops on the host, which keeps all that happens in view.

use oxidnn::{
    Args, DType, Device, Plan, PlanOptions, Result, Rnn, RnnCell, RnnOptions, SequenceLayout, Sequences, Tensor,
};

const TEXT: &[u8] = include_bytes!("char_lstm.txt");
/// ASCII, one-hot.
const SYMBOLS: usize = 128;
const HIDDEN: usize = 64;
const STEPS: usize = 32;
const BATCH: usize = 8;

/// Numbers in 0..1 from a linear congruential generator.
struct Random(u64);

impl Random {
    fn next(&mut self) -> f32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 40) as f32 / (1 << 24) as f32
    }
}

/// Weights under RMSProp.
struct Parameters {
    values: Vec<f32>,
    mean_squares: Vec<f32>,
}

impl Parameters {
    fn new(count: usize, random: &mut Random) -> Self {
        let values = (0..count).map(|_| (2.0 * random.next() - 1.0) / (HIDDEN as f32).sqrt()).collect();
        Self { values, mean_squares: vec![0.0; count] }
    }

    fn descend(&mut self, gradient: &[f32]) {
        for ((value, mean_square), gradient) in self.values.iter_mut().zip(&mut self.mean_squares).zip(gradient) {
            *mean_square = 0.9 * *mean_square + 0.1 * gradient * gradient;
            *value -= 0.01 * gradient / (mean_square.sqrt() + 1e-4);
        }
    }
}

struct Model {
    device: Device,
    options: RnnOptions,
    rnn: Rnn,
    /// Forward, backward data and backward weights.
    plans: [Plan; 3],
    lstm: Parameters,
    /// `[SYMBOLS, HIDDEN]`.
    output: Parameters,
    random: Random,
}

impl Model {
    fn new(device: Device) -> Result<Self> {
        let options = RnnOptions::new(RnnCell::Lstm, SYMBOLS, HIDDEN);
        let rnn = Rnn::new(&options, &Sequences::uniform(SequenceLayout::BatchMajor, STEPS, BATCH)?, DType::F32)?;
        let plan = |operation| Plan::new(&device, &operation, &PlanOptions::new());
        let plans = [plan(rnn.forward()?)?, plan(rnn.backward_data()?)?, plan(rnn.backward_weights()?)?];
        let mut random = Random(1);
        let [lstm, output] = [rnn.desc("w")?.len(), SYMBOLS * HIDDEN].map(|count| Parameters::new(count, &mut random));
        Ok(Self { device, options, rnn, plans, lstm, output, random })
    }

    fn probabilities(&self, h: &[f32]) -> Vec<f32> {
        let weight = |row: &[f32]| row.iter().zip(h).map(|(w, h)| w * h).sum::<f32>().exp();
        let weights: Vec<_> = self.output.values.chunks(HIDDEN).map(weight).collect();
        let total: f32 = weights.iter().sum();
        weights.iter().map(|weight| weight / total).collect()
    }

    /// One step on random stretches of the text. Returns the loss, in nats a character.
    fn train(&mut self) -> Result<f32> {
        let starts = [(); BATCH].map(|()| (self.random.next() * (TEXT.len() - STEPS - 1) as f32) as usize);
        let stretches = |shift: usize| starts.iter().flat_map(move |start| &TEXT[start + shift..][..STEPS]);
        let upload = |name, values: &[f32]| Tensor::from_memory(&self.device, &self.rnn.desc(name)?, values);
        let zeros = |name| Tensor::zeros(&self.device, &self.rnn.desc(name)?);
        let [forward, backward_data, backward_weights] = &self.plans;

        let (x, w) = (upload("x", &one_hot(stretches(0)))?, upload("w", &self.lstm.values)?);
        let (mut y, mut reserve) = (zeros("y")?, zeros("reserve")?);
        forward.run(Args::new().input("x", &x).input("w", &w).output("y", &mut y).output("reserve", &mut reserve))?;

        let (mut loss, mut dy, mut d_output) = (0.0, vec![0.0; y.desc().len()], vec![0.0; SYMBOLS * HIDDEN]);
        for ((h, dh), &next) in y.to_vec::<f32>()?.chunks(HIDDEN).zip(dy.chunks_mut(HIDDEN)).zip(stretches(1)) {
            let mut errors = self.probabilities(h);
            loss -= errors[usize::from(next)].ln();
            errors[usize::from(next)] -= 1.0;
            for ((error, row), d_row) in
                errors.iter().zip(self.output.values.chunks(HIDDEN)).zip(d_output.chunks_mut(HIDDEN))
            {
                dh.iter_mut().zip(row).for_each(|(dh, weight)| *dh += error * weight);
                d_row.iter_mut().zip(h).for_each(|(d_weight, h)| *d_weight += error * h);
            }
        }

        let (dy, mut dx, mut deltas, mut dw) = (upload("dy", &dy)?, zeros("dx")?, zeros("deltas")?, zeros("dw")?);
        let with_reserve = || Args::new().input("reserve", &reserve);
        backward_data
            .run(with_reserve().input("dy", &dy).input("w", &w).output("dx", &mut dx).output("deltas", &mut deltas))?;
        backward_weights.run(with_reserve().input("x", &x).input("deltas", &deltas).output("dw", &mut dw))?;
        self.lstm.descend(&dw.to_vec::<f32>()?);
        self.output.descend(&d_output);
        Ok(loss / (STEPS * BATCH) as f32)
    }

    /// Continues `prompt` with the likeliest characters, one step at a time, carrying the state along.
    fn write(&self, prompt: &str, length: usize) -> Result<String> {
        let one_step = Sequences::uniform(SequenceLayout::Packed, 1, 1)?;
        let rnn = Rnn::new(&self.options, &one_step, DType::F32)?.initial_state(true, true).final_state(true, true);
        let plan = Plan::new(&self.device, &rnn.inference()?, &PlanOptions::new())?;
        let zeros = |name| Tensor::zeros(&self.device, &rnn.desc(name)?);
        let w = Tensor::from_memory(&self.device, &rnn.desc("w")?, &self.lstm.values)?;
        let (mut text, mut h, mut c) = (prompt.as_bytes().to_vec(), zeros("hx")?, zeros("cx")?);
        for at in 0..length {
            let x = Tensor::from_slice(&self.device, &[1, SYMBOLS], &one_hot(&text[at..=at]))?;
            let (mut y, mut next_h, mut next_c) = (zeros("y")?, zeros("hy")?, zeros("cy")?);
            let inputs = Args::new().input("x", &x).input("w", &w).input("hx", &h).input("cx", &c);
            plan.run(inputs.output("y", &mut y).output("hy", &mut next_h).output("cy", &mut next_c))?;
            (h, c) = (next_h, next_c);
            if at + 1 == text.len() {
                let chances = (0..).zip(self.probabilities(&y.to_vec::<f32>()?));
                text.extend(chances.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(symbol, _): (u8, _)| symbol));
            }
        }
        Ok(String::from_utf8_lossy(&text).into())
    }
}

fn one_hot<'a>(text: impl IntoIterator<Item = &'a u8>) -> Vec<f32> {
    text.into_iter().flat_map(|&symbol| (0..SYMBOLS).map(move |at| f32::from(at == usize::from(symbol)))).collect()
}

fn main() -> Result<()> {
    let mut model = Model::new(Device::auto()?)?;
    for step in 0..=800 {
        let loss = model.train()?;
        if step % 100 == 0 {
            println!("step {step:3}: loss {loss:.3}");
        }
    }
    println!("{}", model.write("The ferry ", 200)?);
    Ok(())
}

#[test]
fn the_loss_falls() -> Result<()> {
    let mut model = Model::new(Device::auto()?)?;
    let losses = (0..200).map(|_| model.train()).collect::<Result<Vec<_>>>()?;
    // Knowing only the character before would give about 1.9.
    assert!(losses[0] > 4.5 && losses[199] < 1.0, "{losses:?}");
    assert_eq!(model.write("The ferry ", 20)?.len(), 21);
    Ok(())
}
