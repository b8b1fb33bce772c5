//! GF(2⁸) with the polynomial x⁸ + x⁴ + x³ + x² + 1 and the generator 2, as in Linux and ISA-L.

const POWERS: [u8; 255] = {
    let (mut powers, mut n) = ([1; 255], 1);
    while n < 255 {
        powers[n] = double(powers[n - 1]);
        n += 1;
    }
    powers
};

const LOGARITHMS: [usize; 256] = {
    let (mut logarithms, mut n) = ([0; 256], 0);
    while n < 255 {
        logarithms[POWERS[n] as usize] = n;
        n += 1;
    }
    logarithms
};

const fn double(a: u8) -> u8 {
    (a << 1) ^ if a & 0x80 == 0 { 0 } else { 0x1d }
}

/// The generator to the power `n`: the weight in Q of a row's data unit `n`.
pub(crate) const fn power(n: usize) -> u8 {
    POWERS[n % 255]
}

/// The `n` whose [`power`] is `a`, which is not 0.
pub(crate) const fn logarithm(a: u8) -> usize {
    LOGARITHMS[a as usize]
}

pub(crate) const fn multiply(a: u8, b: u8) -> u8 {
    if a == 0 || b == 0 { 0 } else { power(logarithm(a) + logarithm(b)) }
}

/// The multiplicative inverse of `a`, which is not 0.
pub(crate) const fn inverse(a: u8) -> u8 {
    power(255 - logarithm(a))
}

/// For each factor, its products with every low nibble and then with every high one.
#[cfg(target_arch = "x86_64")]
pub(super) static NIBBLES: [[[u8; 16]; 2]; 256] = {
    let (mut tables, mut factor) = ([[[0; 16]; 2]; 256], 255_u8);
    while factor > 0 {
        let mut nibble = 0;
        while nibble < 16 {
            tables[factor as usize][0][nibble as usize] = multiply(factor, nibble);
            tables[factor as usize][1][nibble as usize] = multiply(factor, nibble << 4);
            nibble += 1;
        }
        factor -= 1;
    }
    tables
};

/// For each factor, the bit matrix that multiplies by it, as `GF2P8AFFINEQB` takes one.
#[cfg(target_arch = "x86_64")]
pub(super) static MATRICES: [u64; 256] = {
    let (mut matrices, mut factor) = ([0; 256], 255_u8);
    while factor > 0 {
        let mut bit = 0;
        while bit < 64 {
            let (from, to) = (bit % 8, 7 - bit / 8);
            matrices[factor as usize] |= ((multiply(factor, 1 << from) >> to & 1) as u64) << bit;
            bit += 1;
        }
        factor -= 1;
    }
    matrices
};
