//! fp32 on tensor cores must be as good as plain fp32.

use oxidnn::*;

const SOLVER: &str = "thirds_sm90";
const PIXELS: usize = 64;
const FILTERS: usize = 64;

/// A pointwise layer, with x as `[channel][pixel]` and w as `[filter][channel]`. `None` without that solver.
fn on_tensor_cores(x: &[f32], w: &[f32]) -> Option<Vec<f32>> {
    let device = Device::auto().unwrap();
    let channels = x.len() / PIXELS;
    let x = Tensor::from_slice(&device, &[1, channels, PIXELS], x).unwrap();
    let w = Tensor::from_slice(&device, &[FILTERS, channels, 1], w).unwrap();
    let conv = Conv::new(x.desc(), w.desc(), &ConvOptions::new()).unwrap();
    if !conv.forward().unwrap().solvers(&device).contains(&SOLVER) {
        if device.is_gpu() {
            oxidnn_check::skip("fp32 on tensor cores", &"this GPU has no wgmma instructions");
        } else {
            oxidnn_check::skip_without_gpu("fp32 on tensor cores", &"there is no GPU");
        }
        return None;
    }
    let plan = Plan::new(&device, &conv.forward().unwrap(), &PlanOptions::new().solver(SOLVER)).unwrap();
    let mut y = Tensor::zeros(&device, conv.output_desc()).unwrap();
    plan.run(Args::new().input("x", &x).input("w", &w).output("y", &mut y)).unwrap();
    Some(y.to_vec().unwrap())
}

/// Each output, from `add` over its terms in order.
fn sums<T: Default>(x: &[f32], w: &[f32], add: impl Fn(T, f32, f32) -> T) -> Vec<T> {
    let sum = |filter: &[f32], pixel: usize| {
        filter.iter().zip(x[pixel..].iter().step_by(PIXELS)).fold(T::default(), |sum, (&w, &x)| add(sum, x, w))
    };
    w.chunks(x.len() / PIXELS).flat_map(|filter| (0..PIXELS).map(move |pixel| sum(filter, pixel))).collect()
}

fn plain(x: &[f32], w: &[f32]) -> Vec<f32> {
    sums(x, w, |sum, x, w| x.mul_add(w, sum))
}

/// With all 24 bits in use.
fn random(rng: &mut fastrand::Rng, count: usize, least: f64) -> Vec<f32> {
    (0..count).map(|_| (least + (1.0 - least) * rng.f64()) as f32).collect()
}

#[test]
fn the_error_is_no_larger_than_that_of_plain_sums() {
    let mut rng = fastrand::Rng::with_seed(1);
    // Terms of one sign show a bias that signed ones would hide.
    for (channels, least) in [(128, -1.0), (128, 0.0), (256, -1.0), (256, 0.0), (2048, -1.0), (2048, 0.0)] {
        let [x, w] = [PIXELS, FILTERS].map(|count| random(&mut rng, channels * count, least));
        let Some(ours) = on_tensor_cores(&x, &w) else { return };
        let exact = sums(&x, &w, |sum: f64, x, w| sum + f64::from(x) * f64::from(w));
        let [ours, plain] = [ours, plain(&x, &w)].map(|got| {
            got.iter().zip(&exact).map(|(&got, exact)| (f64::from(got) - exact).powi(2)).sum::<f64>().sqrt()
        });
        println!("{channels} terms from {least} to 1: {:.2} of the plain error", ours / plain);
        assert!(ours <= plain, "{channels} terms from {least} to 1: {ours} against {plain}");
    }
}

#[test]
fn values_at_the_ends_of_the_range_survive() {
    let mut rng = fastrand::Rng::with_seed(2);
    for odd in [f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::MAX, 1.234_567_8e-37] {
        let mut x = vec![0.0; 128 * PIXELS];
        let w = random(&mut rng, 128 * FILTERS, 0.5);
        x[3 * PIXELS + 5] = odd;
        let Some(ours) = on_tensor_cores(&x, &w) else { return };
        let same = |(ours, plain): (&f32, f32)| *ours == plain || (ours.is_nan() && plain.is_nan());
        assert!(ours.iter().zip(plain(&x, &w)).all(same), "{odd}");
    }
}
