//! Moves numbers between BSON's four numeric types and ours, exactly or not at all.
//!
//! A double stands for its shortest decimal digits, as it does in JSON: the
//! double `19.99` and the decimal `19.99` each fit the other's column, because
//! either can be read back unchanged.

use super::raw::Value;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Number {
    Integer(i64),
    Double(f64),
    Decimal(Digits),
    /// A Decimal128 NaN or infinity.
    DecimalNotFinite(f64),
}

/// `coefficient` times ten to the power of `exponent`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Digits {
    pub negative: bool,
    pub coefficient: u128,
    pub exponent: i32,
}

impl Number {
    #[inline]
    pub fn of(value: Value<'_>) -> Option<Number> {
        Some(match value {
            Value::Int32(integer) => Number::Integer(integer.into()),
            Value::Int64(integer) => Number::Integer(integer),
            Value::Double(double) => Number::Double(double),
            Value::Decimal(bytes) => decimal128(u128::from_le_bytes(*bytes)),
            _ => return None,
        })
    }

    #[inline]
    pub fn to_bigint(self) -> Option<i64> {
        match self {
            Number::Integer(integer) => Some(integer),
            Number::Double(double) => (double.fract() == 0.0).then(|| i64::try_from(double as i128).ok())?,
            Number::Decimal(digits) => digits.unscaled(38, 0)?.try_into().ok(),
            Number::DecimalNotFinite(_) => None,
        }
    }

    #[inline]
    pub fn to_double(self) -> Option<f64> {
        match self {
            Number::Double(double) | Number::DecimalNotFinite(double) => Some(double),
            Number::Integer(integer) if integer.unsigned_abs() <= 1 << f64::MANTISSA_DIGITS => Some(integer as f64),
            Number::Integer(integer) => (integer as f64 as i128 == i128::from(integer)).then_some(integer as f64),
            Number::Decimal(digits) => {
                let sign = if digits.negative { "-" } else { "" };
                let double = format!("{sign}{}e{}", digits.coefficient, digits.exponent).parse().ok()?;
                (Number::Double(double).digits()? == digits.trimmed()).then_some(double)
            }
        }
    }

    /// The value of a `DECIMAL(precision, scale)`, without its point.
    #[inline]
    pub fn to_decimal(self, precision: u8, scale: u8) -> Option<i128> {
        match self {
            Number::Decimal(digits) => digits.unscaled(precision, scale),
            other => other.digits()?.unscaled(precision, scale),
        }
    }

    /// The digits of a finite number, without trailing zeros.
    pub fn digits(self) -> Option<Digits> {
        match (self, self.to_bigint()) {
            (Number::Decimal(digits), _) => Some(digits.trimmed()),
            (_, Some(integer)) => Some(
                Digits { negative: integer < 0, coefficient: integer.unsigned_abs().into(), exponent: 0 }.trimmed(),
            ),
            (Number::Double(double), None) => Digits::parse(&format!("{double:e}")),
            _ => None,
        }
    }
}

fn decimal128(bits: u128) -> Number {
    let negative = bits >> 127 == 1;
    let (exponent, coefficient) = match (bits >> 122) & 0b11111 {
        0b11111 => return Number::DecimalNotFinite(f64::NAN),
        0b11110 => return Number::DecimalNotFinite(if negative { f64::NEG_INFINITY } else { f64::INFINITY }),
        0b11000.. => (bits >> 111, 0),
        _ => (bits >> 113, bits & ((1 << 113) - 1)),
    };
    // IEEE 754 reads a coefficient beyond 34 digits as zero.
    let coefficient = if coefficient < POWERS[34] { coefficient } else { 0 };
    Number::Decimal(Digits { negative, coefficient, exponent: (exponent & 0x3FFF) as i32 - 6176 })
}

const POWERS: [u128; 39] = {
    let mut powers = [1; 39];
    let mut index = 1;
    while index < powers.len() {
        powers[index] = powers[index - 1] * 10;
        index += 1;
    }
    powers
};

impl Digits {
    /// Reads decimal or scientific notation with at most 38 significant digits.
    pub fn parse(text: &str) -> Option<Digits> {
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let negative = mantissa.starts_with('-');
        let mantissa = mantissa.trim_start_matches('-');
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let fraction = fraction.trim_end_matches('0');
        let coefficient = format!("0{whole}{fraction}").parse().ok()?;
        let exponent = exponent.parse::<i32>().ok()?.checked_sub(fraction.len().try_into().ok()?)?;
        Some(Digits { negative, coefficient, exponent }.trimmed())
    }

    /// The one spelling of this value: no trailing zeros, and no sign on zero.
    pub fn trimmed(mut self) -> Digits {
        if self.coefficient == 0 {
            return Digits { negative: false, coefficient: 0, exponent: 0 };
        }
        while self.coefficient.is_multiple_of(10) {
            self.coefficient /= 10;
            self.exponent = self.exponent.saturating_add(1);
        }
        self
    }

    /// How many digits stand before the point.
    pub fn whole_digits(self) -> i32 {
        self.coefficient.checked_ilog10().map_or(0, |log| (log as i32 + 1 + self.exponent).max(0))
    }

    #[inline]
    pub fn unscaled(self, precision: u8, scale: u8) -> Option<i128> {
        let scale = i32::from(scale);
        let digits = if self.exponent < -scale || self.coefficient == 0 { self.trimmed() } else { self };
        let shift = usize::try_from(digits.exponent.checked_add(scale)?).ok()?;
        let magnitude = digits.coefficient.checked_mul(*POWERS.get(shift)?)?;
        let fits = magnitude < *POWERS.get(usize::from(precision))?;
        fits.then(|| if digits.negative { -(magnitude as i128) } else { magnitude as i128 })
    }

    /// Appends the digits as MongoDB prints a Decimal128.
    pub fn write(self, out: &mut Vec<u8>) {
        let mut buffer = itoa::Buffer::new();
        let digits = buffer.format(self.coefficient).as_bytes();
        let point = digits.len() as i32 + self.exponent;
        if self.negative {
            out.push(b'-');
        }
        let mut pointed = |whole: &[u8], zeros: i32, fraction: &[u8]| {
            out.extend_from_slice(whole);
            if !fraction.is_empty() {
                out.push(b'.');
                out.extend((0..zeros).map(|_| b'0'));
                out.extend_from_slice(fraction);
            }
        };
        if self.exponent > 0 || point < -5 {
            pointed(&digits[..1], 0, &digits[1..]);
            out.extend_from_slice(format!("E{:+}", point - 1).as_bytes());
        } else if point > 0 {
            pointed(&digits[..point as usize], 0, &digits[point as usize..]);
        } else {
            pointed(b"0", -point, digits);
        }
    }
}

impl Number {
    /// Appends the number as text that reads back as the same number.
    #[inline]
    pub fn write(self, out: &mut Vec<u8>) {
        match self {
            Number::Integer(integer) => out.extend_from_slice(itoa::Buffer::new().format(integer).as_bytes()),
            Number::Decimal(digits) => digits.write(out),
            Number::Double(double) | Number::DecimalNotFinite(double) => write_double(out, double),
        }
    }
}

/// Its shortest digits. The tables have exponents without a plus sign.
#[inline]
fn write_double(out: &mut Vec<u8>, double: f64) {
    let mut buffer = zmij::Buffer::new();
    match double {
        f64::INFINITY => out.extend_from_slice(b"Infinity"),
        f64::NEG_INFINITY => out.extend_from_slice(b"-Infinity"),
        ..=-1e16 | 1e16.. => out.extend(buffer.format(double).bytes().filter(|byte| *byte != b'+')),
        _ => out.extend_from_slice(buffer.format(double).as_bytes()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tables hold this text, so it must stay as releases have written it.
    #[test]
    fn a_double_is_spelled_as_ryu_spells_it() {
        let mut rng = fastrand::Rng::with_seed(3);
        let powers = (-324..=308).map(|exponent| format!("1e{exponent}").parse::<f64>().unwrap());
        let edges = powers.flat_map(|power| [power.next_down(), power, power.next_up(), -power]);
        let random = (0..50_000).flat_map(|_| {
            [f64::from_bits(rng.u64(..)), f64::from(rng.i32(..)) / 100.0, rng.u64(..1 << 56) as f64 / 8.0]
        });
        for double in edges.chain(random).chain([f64::NAN, -0.0, f64::MAX, f64::MIN_POSITIVE]) {
            let mut text = Vec::new();
            Number::Double(double).write(&mut text);
            assert_eq!(str::from_utf8(&text).unwrap(), ryu::Buffer::new().format(double));
        }
    }

    fn decimal(text: &str) -> Number {
        Number::of(Value::Decimal(&text.parse::<bson::Decimal128>().unwrap().bytes())).unwrap()
    }

    #[test]
    fn decimals_print_as_the_bson_crate_prints_them() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..5000 {
            let exponent = if rng.bool() { rng.i32(-40..5) } else { rng.i32(-6176..6111) };
            let text =
                format!("{}{}E{exponent}", ["", "-"][rng.usize(..2)], rng.u128(..POWERS[34]) / POWERS[rng.usize(..35)]);
            let mut ours = Vec::new();
            decimal(&text).write(&mut ours);
            assert_eq!(str::from_utf8(&ours).unwrap(), text.parse::<bson::Decimal128>().unwrap().to_string());
        }
    }

    #[test]
    fn a_number_fits_exactly_or_not_at_all() {
        assert_eq!(Number::Double(10.0).to_bigint(), Some(10));
        assert_eq!(Number::Double(10.5).to_bigint(), None);
        assert_eq!(Number::Double(2f64.powi(63)).to_bigint(), None);
        assert_eq!(Number::Double(f64::INFINITY).to_bigint(), None);
        assert_eq!(Number::Integer(i64::MAX).to_double(), None);
        assert_eq!(Number::Integer((1 << 53) + 1).to_double(), None);
        assert_eq!(Number::Double(19.99).to_decimal(38, 9), Some(19_990_000_000));
        assert_eq!(Number::Double(0.1 + 0.2).to_decimal(38, 9), None);
        assert_eq!(decimal("19.990").to_double(), Some(19.99));
        assert_eq!(decimal("0.10000000000000000001").to_double(), None);
        assert_eq!(decimal("1.2300").to_decimal(4, 2), Some(123));
        assert_eq!(decimal("100").to_decimal(4, 2), None);
        assert_eq!(decimal("-0E+6000").to_decimal(38, 9), Some(0));
        assert_eq!(decimal("1E+6144").to_decimal(38, 9), None);
        assert_eq!(decimal("1E+6144").to_double(), None);
    }
}
