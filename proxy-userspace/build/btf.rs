//! Has `bpftool` print a newtype as the number that it holds.
//!
//! The compiler describes `struct Algorithm(u32)` as a struct with a field `__0`, which `bpftool`
//! prints as `"algorithm": { "__0": 2 }`. As a typedef, it is `"algorithm": 2`.

const INTEGER: u32 = 1;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const TYPEDEF: u32 = 8;
/// The magic number, the version, no flags, and the header's length (`linux/btf.h`).
const START: [u8; 8] = [0x9f, 0xeb, 1, 0, 24, 0, 0, 0];
const HEADER: usize = 24;

/// The types keep their numbers, and the section its size. Returns `None` for an object with no
/// BTF, or with a kind of type that is not known here.
pub fn unwrap_newtypes(object: &mut [u8]) -> Option<()> {
    let start = object.windows(START.len()).position(|it| it == START)?;
    let (header, body) = object[start..].split_at_mut_checked(HEADER)?;
    let [_, _, 0, length, strings_at, strings_length] = words(header)[..] else {
        return None;
    };
    let old = words(body.get(..length as usize)?);
    let strings = body
        .get(strings_at as usize..)?
        .get(..strings_length as usize)?;

    let (mut types, mut rest) = (Vec::new(), &old[..]);
    while let [_, info, ..] = *rest {
        let (one, others) = rest.split_at_checked(3 + extra_words(info)?)?;
        types.push(one);
        rest = others;
    }
    let mut new = Vec::new();
    for one in &types {
        match **one {
            [name, info, _, field, inner, 0]
                if kind(info) == STRUCT
                    && strings.get(field as usize..)?.starts_with(b"__0\0")
                    && [INTEGER, ARRAY].contains(&kind(types.get(inner as usize - 1)?[1])) =>
            {
                new.extend([name, TYPEDEF << 24, inner]);
            }
            _ => new.extend(*one),
        }
    }
    let mut new: Vec<_> = new.into_iter().flat_map(u32::to_le_bytes).collect();
    // The kernel wants the strings straight after the types.
    let length = u32::try_from(new.len()).ok()?.to_le_bytes();
    header[12..20].copy_from_slice(&[length, length].concat());
    new.extend(strings);
    body[..new.len()].copy_from_slice(&new);
    Some(())
}

fn words(bytes: &[u8]) -> Vec<u32> {
    let (words, _) = bytes.as_chunks();
    words.iter().copied().map(u32::from_le_bytes).collect()
}

fn kind(info: u32) -> u32 {
    info >> 24 & 0x1f
}

/// What follows the three words that every type has.
fn extra_words(info: u32) -> Option<usize> {
    let count = info as usize & 0xffff;
    Some(match kind(info) {
        // Pointers, declarations, typedefs, qualifiers, functions, floats and type tags.
        2 | 7..=12 | 16 | 18 => 0,
        // Variables and declaration tags too.
        INTEGER | 14 | 17 => 1,
        ARRAY => 3,
        // Enums and prototypes.
        6 | 13 => 2 * count,
        // Unions, sections and wide enums too.
        STRUCT | 5 | 15 | 19 => 3 * count,
        _ => return None,
    })
}
