//! Pooling's sizes and divisors, and the accuracy of its long sums.

use oxidnn::*;

fn pooled(x: &Tensor, options: PoolOptions) -> Result<Vec<f32>> {
    pool(x, &options)?.to_vec()
}

#[test]
fn a_window_beyond_its_input_gives_one_output_as_in_miopen() -> Result<()> {
    let x = Tensor::from_slice(&Device::auto()?, &[1, 1, 3], &[1.0f32, 5.0, 6.0])?;
    assert_eq!(pooled(&x, PoolOptions::new(PoolMode::Max, 8))?, [6.0]);
    assert_eq!(pooled(&x, PoolOptions::new(PoolMode::Average, 8))?, [4.0]);
    assert_eq!(pooled(&x, PoolOptions::new(PoolMode::AverageWithPadding, 8).padding(1))?, [1.5]);
    // A window that ceil mode admits keeps PyTorch's divisor.
    assert_eq!(pooled(&x, PoolOptions::new(PoolMode::AverageWithPadding, 4).ceil_mode(true))?, [4.0]);
    Ok(())
}

#[test]
fn the_output_may_have_more_windows_than_fit_or_fewer() -> Result<()> {
    let x = Tensor::from_slice(&Device::auto()?, &[1, 1, 5], &[1.0f32, 3.0, 5.0, 7.0, 9.0])?;
    assert_eq!(pooled(&x, PoolOptions::new(PoolMode::Average, 2).output_size(1))?, [2.0]);
    assert_eq!(pooled(&x, PoolOptions::new(PoolMode::Average, 2).output_size(3))?, [2.0, 6.0, 9.0]);
    assert_eq!(pooled(&x, PoolOptions::new(PoolMode::AverageWithPadding, 2).output_size(3))?, [2.0, 6.0, 4.5]);
    Ok(())
}

#[test]
fn the_mean_of_a_large_flat_image_is_its_value() -> Result<()> {
    let x = Tensor::from_slice(&Device::auto()?, &[1, 1, 2048, 2048], &vec![0.7f32; 2048 * 2048])?;
    for output in [1, 3] {
        let means = pooled(&x, PoolOptions::adaptive(PoolMode::Average, output))?;
        assert!(means.iter().all(|mean| (mean / 0.7 - 1.0).abs() < 1e-5), "{means:?}");
    }
    Ok(())
}
