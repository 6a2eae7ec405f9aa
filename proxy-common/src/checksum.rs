//! Checksum arithmetic: what a changed field does to an Internet checksum or to SCTP's CRC32c.

/// A one's-complement sum of 16-bit words as they lie in a packet, or a change to such a sum.
///
/// The sum is the same in either byte order (RFC 1071), so nothing here swaps bytes.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Sum(u32);

impl Sum {
    pub fn of(words: &[u16]) -> Self {
        Self(words.iter().map(|&word| u32::from(word)).sum())
    }

    /// Writes `new` over `field`, and returns the change that this makes to a sum.
    #[inline]
    pub fn replace<const N: usize>(field: &mut [u16; N], new: [u16; N]) -> Self {
        let mut change = 0;
        for (old, new) in field.iter_mut().zip(new) {
            change += u32::from(!*old) + u32::from(new);
            *old = new;
        }
        Self(change)
    }

    #[expect(clippy::cast_possible_truncation, reason = "two folds leave 16 bits")]
    pub fn fold(self) -> u16 {
        let once = (self.0 & 0xffff) + (self.0 >> 16);
        (once + (once >> 16)) as u16
    }

    /// One's complement has two zeros.
    pub fn is_zero(self) -> bool {
        matches!(self.fold(), 0 | u16::MAX)
    }

    /// The checksum of a message that has this sum.
    pub fn checksum(self) -> u16 {
        !self.fold()
    }

    /// Updates `checksum` for this change (RFC 1624), and returns the change to the field itself.
    pub fn apply(self, checksum: &mut u16) -> Self {
        let updated = (self + Self::of(&[!*checksum])).checksum();
        Self::replace(core::array::from_mut(checksum), [updated])
    }

    /// As [`Sum::apply`], for UDP, where 0 stands for no checksum.
    pub fn apply_to_udp(self, checksum: &mut u16) -> Self {
        if *checksum == 0 {
            return Self::default();
        }
        let change = self.apply(checksum);
        if *checksum == 0 {
            *checksum = 0xffff;
        }
        change
    }
}

impl core::ops::Add for Sum {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

/// What to XOR into the CRC32c of a `length`-byte message whose first four bytes, read as a
/// little-endian number, were XORed with `change`. Those bytes are SCTP's ports.
///
/// A CRC is linear, so this is `change` times x^(8 × length), and no payload needs reading.
pub fn crc32c_change(change: u32, length: u16) -> u32 {
    const ONE: u32 = 1 << 31;
    const X_TO_THE_8: u32 = ONE >> 8;
    let mut product = change;
    let mut power = X_TO_THE_8;
    for bit in 0..u16::BITS {
        if length >> bit & 1 == 1 {
            product = multiply(product, power);
        }
        power = multiply(power, power);
    }
    product
}

/// Multiplies two polynomials modulo Castagnoli's. The top bit is the constant term.
#[inline(never)]
fn multiply(mut a: u32, mut b: u32) -> u32 {
    const CASTAGNOLI: u32 = 0x82f6_3b78;
    // Hidden from the compiler, which would make a branch of it, and a fork for the verifier.
    let all_or_none = |bit: u32| core::hint::black_box(bit).wrapping_neg();
    let mut product = 0;
    for _ in 0..u32::BITS {
        product ^= b & all_or_none(a >> 31);
        a <<= 1;
        b = (b >> 1) ^ (CASTAGNOLI & all_or_none(b & 1));
    }
    product
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_mended_checksum_verifies(mut field: [u16; 8], new: [u16; 8], rest in 1..=u16::MAX) {
            let mut checksum = (Sum::of(&field) + Sum::of(&[rest])).checksum();
            let _ = Sum::replace(&mut field, new).apply(&mut checksum);
            prop_assert_eq!((Sum::of(&field) + Sum::of(&[rest, checksum])).fold(), 0xffff);
        }

        #[test]
        fn a_mended_crc_equals_a_fresh_one(old: u32, new: u32, rest in vec(any::<u8>(), 8..3000)) {
            let crc = |ports: u32| {
                let message = [ports.to_le_bytes().as_slice(), &rest].concat();
                crc::Crc::<u32>::new(&crc::CRC_32_ISCSI).checksum(&message)
            };
            let length = u16::try_from(rest.len() + 4)?;
            prop_assert_eq!(crc(old) ^ crc32c_change(old ^ new, length), crc(new));
        }
    }

    #[test]
    fn udp_keeps_no_checksum_and_never_gains_it() {
        let mut absent = 0;
        let _ = Sum::of(&[7]).apply_to_udp(&mut absent);
        assert_eq!(absent, 0);

        let mut would_be_zero = 7;
        let _ = Sum::of(&[7]).apply_to_udp(&mut would_be_zero);
        assert_eq!(would_be_zero, 0xffff);
    }
}
