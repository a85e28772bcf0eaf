//! Exact multiplication by a fraction, with no division.

/// A rational number as an integer part and 128 fraction bits, rounded up.
///
/// For any 64-bit factor, the rounding adds less than 2^-64 to the product, and a product that is
/// not an integer is at least 1/denominator from the next integer. So the floor and the ceiling are
/// exact.
#[derive(Clone, Copy, Default)]
pub(crate) struct Ratio {
    integer: u64,
    fraction_high: u64,
    fraction_low: u64,
}

impl Ratio {
    pub(crate) fn new(numerator: u64, denominator: u64) -> Self {
        let divisor = u128::from(denominator);
        let scaled_remainder = u128::from(numerator % denominator) << 64;
        let fraction_bits = ((scaled_remainder / divisor) << 64)
            + ((scaled_remainder % divisor) << 64).div_ceil(divisor);
        Self {
            integer: numerator / denominator,
            fraction_high: (fraction_bits >> 64) as u64,
            fraction_low: fraction_bits as u64,
        }
    }

    /// Returns `factor` times the fractional part, with 64 fraction bits.
    #[inline(always)]
    fn multiply_fraction(self, factor: u64) -> u128 {
        let factor = u128::from(factor);
        factor * u128::from(self.fraction_high) + ((factor * u128::from(self.fraction_low)) >> 64)
    }

    /// Returns `factor` times this ratio, rounded down.
    #[inline(always)]
    pub(crate) fn floor(self, factor: u64) -> u128 {
        u128::from(factor) * u128::from(self.integer) + (self.multiply_fraction(factor) >> 64)
    }

    /// [`floor`](Self::floor) for a ratio below 1.
    #[inline(always)]
    pub(crate) fn floor_of_proper(self, factor: u64) -> u64 {
        (self.multiply_fraction(factor) >> 64) as u64
    }

    /// Returns the first 64 fraction bits of the product with `factor`.
    #[inline(always)]
    pub(crate) fn get_fraction_bits(self, factor: u64) -> u64 {
        self.multiply_fraction(factor) as u64
    }

    /// [`floor`](Self::floor) modulo 2^64, for a product that is known to fit in 64 bits.
    #[inline(always)]
    pub(crate) fn floor_wrapping(&self, factor: u64) -> u64 {
        let integer = factor.wrapping_mul(self.integer);
        if self.fraction_high == 0 {
            integer
        } else {
            integer.wrapping_add((self.multiply_fraction(factor) >> 64) as u64)
        }
    }

    /// Returns `factor` times this ratio, rounded up.
    #[inline(always)]
    pub(crate) fn ceil(self, factor: u64) -> u128 {
        self.floor(factor) + u128::from(self.multiply_fraction(factor) as u64 != 0)
    }
}

/// Returns the greatest common divisor of `a` and `b`.
pub(crate) fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::Ratio;

    #[test]
    fn agrees_with_division_at_every_magnitude() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut generate_number = || match rng.u8(..8) {
            0 => u64::MAX - rng.u64(..3),
            _ => rng.u64(..) >> rng.u32(..64),
        };
        for round in 0..200_000 {
            let numerator = generate_number();
            let denominator = generate_number().max(1);
            let factor = if round % 2 == 0 {
                generate_number()
            } else {
                generate_number() / denominator * denominator
            };
            let product = u128::from(factor) * u128::from(numerator);
            let ratio = Ratio::new(numerator, denominator);
            assert_eq!(ratio.floor(factor), product / u128::from(denominator));
            assert_eq!(ratio.floor_wrapping(factor), ratio.floor(factor) as u64);
            assert_eq!(ratio.ceil(factor), product.div_ceil(denominator.into()));
        }
    }
}
