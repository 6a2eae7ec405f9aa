//! Downloads that are checked against their publisher's checksum.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};

use super::packages::{self, Tool};
use crate::process::{Run, command};

pub const CURL: Tool = Tool::new("curl", "curl");

/// Fetches `url` to `path`, which appears only if its SHA-256 is the one at `checksums_url`.
pub fn verified(url: &str, checksums_url: &str, path: &Path) -> Result<()> {
    packages::ensure(&[CURL])?;
    let curl = || {
        let mut curl = command("curl");
        curl.args(["--fail", "--location", "--retry", "3"]);
        curl
    };
    let checksums = curl()
        .args(["--silent", "--show-error", checksums_url])
        .read()?;
    let name = url.rsplit('/').next().unwrap_or(url);
    let expected = checksum_of(name, &checksums)
        .with_context(|| format!("{checksums_url} has no checksum for {name}"))?;

    let draft = path.with_extension("part");
    curl()
        .args(["--progress-bar", url, "--output"])
        .arg(&draft)
        .run()?;
    let actual = command("sha256sum").arg(&draft).read()?;
    ensure!(
        actual.split(' ').next() == Some(expected),
        "{url} does not have the checksum {expected}"
    );
    Ok(fs::rename(draft, path)?)
}

/// Reads either a bare checksum, or lines of `CHECKSUM NAME`.
fn checksum_of<'a>(name: &str, checksums: &'a str) -> Option<&'a str> {
    checksums.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words
            .next()
            .filter(|_| words.next().is_none_or(|file| file == name))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHA256_OF_ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

    /// Whether a file with `content` is installed, given these checksums.
    fn is_accepted(content: &str, checksums: &str) -> bool {
        let folder = tempfile::tempdir().unwrap();
        let publish = |name, text| {
            fs::write(folder.path().join(name), text).unwrap();
            format!("file://{}/{name}", folder.path().display())
        };
        let path = folder.path().join("installed");
        let result = verified(
            &publish("tool", content),
            &publish("sums", checksums),
            &path,
        );
        assert_eq!(result.is_ok(), path.exists());
        result.is_ok()
    }

    #[test]
    fn a_matching_download_is_kept() {
        assert!(is_accepted("abc", SHA256_OF_ABC));
        assert!(is_accepted(
            "abc",
            &format!("00  other\n{SHA256_OF_ABC}  tool\n")
        ));
    }

    #[test]
    fn a_corrupt_or_unlisted_download_is_not() {
        assert!(!is_accepted("abd", SHA256_OF_ABC));
        assert!(!is_accepted("abc", &format!("{SHA256_OF_ABC}  other\n")));
    }
}
