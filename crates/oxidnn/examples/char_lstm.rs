//! Trains a small LSTM to predict the next character of a text, and then lets it write.
//!
//! `cargo run --release --example char_lstm`. oxidnn runs the recurrent layer and the output layer on the best device.
//! The loss and the optimiser are plain loops on the host, which keeps all that happens in view.

use oxidnn::{
    Args, DType, Device, Plan, PlanOptions, Result, Rnn, RnnCell, RnnOptions, SequenceLayout, Sequences, Tensor,
    TensorDesc, View, gemm, softmax,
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
    /// `[HIDDEN, SYMBOLS]`.
    output: Parameters,
    random: Random,
}

impl Model {
    fn new(device: Device) -> Result<Self> {
        let options = RnnOptions::new(RnnCell::Lstm, SYMBOLS, HIDDEN);
        let rnn = Rnn::new(DType::F32, &Sequences::uniform(SequenceLayout::BatchMajor, STEPS, BATCH)?, &options)?;
        let plan = |operation| Plan::new(&device, &operation, &PlanOptions::new());
        let plans = [plan(rnn.training()?)?, plan(rnn.backward_data()?)?, plan(rnn.backward_weights()?)?];
        let mut random = Random(1);
        let [lstm, output] = [rnn.desc("w")?.len(), SYMBOLS * HIDDEN].map(|count| Parameters::new(count, &mut random));
        Ok(Self { device, options, rnn, plans, lstm, output, random })
    }

    fn output_layer(&self) -> Result<Tensor> {
        Tensor::from_slice(&self.device, &[HIDDEN, SYMBOLS], &self.output.values)
    }

    /// One step on random stretches of the text. Returns the loss, in nats a character.
    fn train(&mut self) -> Result<f32> {
        let starts = [(); BATCH].map(|()| (self.random.next() * (TEXT.len() - STEPS - 1) as f32) as usize);
        let stretches = |shift: usize| starts.iter().flat_map(move |start| &TEXT[start + shift..][..STEPS]);
        let upload = |name, values: &[f32]| Tensor::from_memory(&self.device, &self.rnn.desc(name)?, values);
        let zeros = |name| Tensor::zeros(&self.device, &self.rnn.desc(name)?);
        let [forward, backward_data, backward_weights] = &self.plans;

        let x = upload("x", &one_hot(stretches(0)))?;
        let w = upload("w", &self.lstm.values)?;
        let mut y = zeros("y")?;
        let mut reserve = zeros("reserve")?;
        forward.run(Args::new().input("x", &x).input("w", &w).output("y", &mut y).output("reserve", &mut reserve))?;

        let output = self.output_layer()?;
        let mut loss = 0.0;
        let mut errors = probabilities(&y, &output)?;
        for (errors, &next) in errors.chunks_mut(SYMBOLS).zip(stretches(1)) {
            loss -= errors[usize::from(next)].ln();
            errors[usize::from(next)] -= 1.0;
        }
        let errors = Tensor::from_slice(&self.device, &[BATCH * STEPS, SYMBOLS], &errors)?;
        let dh = gemm(&errors, transposed(&output)?)?;
        let d_output = gemm(transposed(&y)?, &errors)?;

        let dy = dh.view(y.desc(), 0)?;
        let mut dx = zeros("dx")?;
        let mut deltas = zeros("deltas")?;
        let mut dw = zeros("dw")?;
        let with_reserve = || Args::new().input("reserve", &reserve);
        backward_data
            .run(with_reserve().input("dy", dy).input("w", &w).output("dx", &mut dx).output("deltas", &mut deltas))?;
        backward_weights.run(with_reserve().input("x", &x).input("deltas", &deltas).output("dw", &mut dw))?;
        self.lstm.descend(&dw.to_vec::<f32>()?);
        self.output.descend(&d_output.to_vec::<f32>()?);
        Ok(loss / (STEPS * BATCH) as f32)
    }

    /// Continues `prompt` with the likeliest characters, one step at a time, carrying the state along.
    fn write(&self, prompt: &str, length: usize) -> Result<String> {
        let one_step = Sequences::uniform(SequenceLayout::Packed, 1, 1)?;
        let rnn = Rnn::new(DType::F32, &one_step, &self.options)?.initial_state(true, true).final_state(true, true);
        let plan = Plan::new(&self.device, &rnn.inference()?, &PlanOptions::new())?;
        let zeros = |name| Tensor::zeros(&self.device, &rnn.desc(name)?);
        let w = Tensor::from_memory(&self.device, &rnn.desc("w")?, &self.lstm.values)?;
        let mut text = prompt.as_bytes().to_vec();
        let mut h = zeros("hx")?;
        let mut c = zeros("cx")?;
        for at in 0..length {
            let x = Tensor::from_slice(&self.device, &[1, SYMBOLS], &one_hot(&text[at..=at]))?;
            let mut y = zeros("y")?;
            let mut next_h = zeros("hy")?;
            let mut next_c = zeros("cy")?;
            let inputs = Args::new().input("x", &x).input("w", &w).input("hx", &h).input("cx", &c);
            plan.run(inputs.output("y", &mut y).output("hy", &mut next_h).output("cy", &mut next_c))?;
            h = next_h;
            c = next_c;
            if at + 1 == text.len() {
                let chances = (0..).zip(probabilities(&y, &self.output_layer()?)?);
                text.extend(chances.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(symbol, _): (u8, _)| symbol));
            }
        }
        Ok(String::from_utf8_lossy(&text).into())
    }
}

/// The rows of a packed tensor, however many axes count them, and its last length.
fn rows_and_width(tensor: &Tensor) -> [usize; 2] {
    let width = tensor.shape()[tensor.desc().rank() - 1];
    [tensor.desc().len() / width, width]
}

fn transposed(tensor: &Tensor) -> Result<View<'_>> {
    let [rows, width] = rows_and_width(tensor);
    tensor.view(&TensorDesc::strided(DType::F32, &[width, rows], &[1, width])?, 0)
}

/// Those of each next symbol, for each state in `y`.
fn probabilities(y: &Tensor, output: &Tensor) -> Result<Vec<f32>> {
    let states = y.view(&TensorDesc::new(DType::F32, &rows_and_width(y))?, 0)?;
    softmax(&gemm(states, output)?, 1)?.to_vec()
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
