//! Takes DWARF out of the BPF object. The linker needs it to make BTF from, but it is five sixths of
//! the object, and the loader would read its relocations.

const FILE_HEADER: usize = 64;
const SECTION_HEADER: usize = 64;
/// Where the file's header has the place of the table of sections, and the number of their names' one.
const TABLE: usize = 0x28;
const NAMES: usize = 0x3e;
/// Where a section's header has its place and its size.
const OFFSET: usize = 0x18;
const SIZE: usize = 0x20;

/// The sections keep their numbers, and their table stays last. Returns `None` for what is no ELF file.
pub fn strip(object: &[u8]) -> Option<Vec<u8>> {
    let mut table = object.get(number::<8>(object, TABLE)?..)?.to_vec();
    let (headers, _) = table.as_chunks_mut::<SECTION_HEADER>();
    let content = |header: &[u8]| {
        let rest = object.get(number::<8>(header, OFFSET)?..)?;
        rest.get(..number::<8>(header, SIZE)?)
    };
    let names = content(headers.get(number::<2>(object, NAMES)?)?)?;
    let mut new = object.get(..FILE_HEADER)?.to_vec();
    for header in headers.iter_mut().skip(1) {
        let name = names.get(number::<4>(header, 0)?..)?;
        let is_dwarf = name.starts_with(b".debug_") || name.starts_with(b".rel.debug_");
        let kept = if is_dwarf { &[] } else { content(header)? };
        set(header, OFFSET, new.len());
        set(header, SIZE, kept.len());
        new.extend(kept);
        new.resize(new.len().next_multiple_of(8), 0);
    }
    let length = new.len();
    set(&mut new, TABLE, length);
    new.extend(table);
    Some(new)
}

fn number<const LENGTH: usize>(bytes: &[u8], at: usize) -> Option<usize> {
    let mut word = [0; 8];
    word[..LENGTH].copy_from_slice(bytes.get(at..at + LENGTH)?);
    u64::from_le_bytes(word).try_into().ok()
}

fn set(bytes: &mut [u8], at: usize, value: usize) {
    bytes[at..at + 8].copy_from_slice(&(value as u64).to_le_bytes());
}
