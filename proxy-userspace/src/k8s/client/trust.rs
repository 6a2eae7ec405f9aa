//! Which serving certificates are trusted: those that an authority has signed and, as in Go, the
//! authorities' own. `openssl req -x509` makes one that is both.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use kube::Config;
use rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject as _},
    server::ParsedCertificate,
};

#[derive(Debug)]
pub struct Trust {
    authorities: Vec<CertificateDer<'static>>,
    usual: Arc<WebPkiServerVerifier>,
}

impl Trust {
    /// Returns none if `config` names no authority, or asks for no check.
    pub fn of(config: &Config, provider: Arc<CryptoProvider>) -> Result<Option<Self>> {
        let authorities = match (&config.root_cert_file, &config.root_cert) {
            _ if config.accept_invalid_certs => return Ok(None),
            (Some(path), _) => CertificateDer::pem_file_iter(path)
                .and_then(Iterator::collect)
                .with_context(|| format!("certificate authority {}", path.display()))?,
            (None, Some(all)) => all.iter().cloned().map(Into::into).collect(),
            (None, None) => return Ok(None),
        };
        Self::new(authorities, provider).map(Some)
    }

    fn new(
        authorities: Vec<CertificateDer<'static>>,
        provider: Arc<CryptoProvider>,
    ) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities.iter().cloned());
        let usual = WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build();
        Ok(Self {
            usual: usual.context("certificate authority")?,
            authorities,
        })
    }
}

/// Whether webpki objects to the certificate's place in a chain. It has checked the dates by then.
fn is_about_the_chain(error: &CertificateError) -> bool {
    match error {
        CertificateError::UnknownIssuer => true,
        CertificateError::Other(other) => matches!(
            other.0.downcast_ref(),
            Some(webpki::Error::CaUsedAsEndEntity)
        ),
        _ => false,
    }
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match (self.usual).verify_server_cert(certificate, intermediates, name, ocsp, now) {
            Err(Error::InvalidCertificate(error))
                if is_about_the_chain(&error) && self.authorities.contains(certificate) =>
            {
                verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            outcome => outcome,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        (self.usual).verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        (self.usual).verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};

    use super::*;

    fn authority() -> CertificateDer<'static> {
        let mut fields = CertificateParams::new(["api".to_owned()]).unwrap();
        fields.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        fields.not_before = date_time_ymd(2020, 1, 1);
        fields.not_after = date_time_ymd(2030, 1, 1);
        let key = KeyPair::generate().unwrap();
        fields.self_signed(&key).unwrap().into()
    }

    #[test]
    fn an_authority_may_serve_but_only_under_its_name_and_within_its_dates() {
        let own = authority();
        #[expect(deprecated, reason = "it is the provider that kube picks")]
        let provider = rustls::crypto::ring::default_provider();
        let trust = Trust::new(vec![own.clone()], provider.into()).unwrap();
        let verdict = |certificate, name: &str, year: u64| {
            let now = UnixTime::since_unix_epoch(Duration::from_hours((year - 1970) * 8766));
            let name = name.try_into().unwrap();
            let verdict = trust.verify_server_cert(certificate, &[], &name, &[], now);
            format!("{verdict:?}")
        };
        assert!(verdict(&own, "api", 2025).starts_with("Ok"));
        assert!(verdict(&own, "other", 2025).contains("NotValidForName"));
        assert!(verdict(&own, "api", 2019).contains("NotValidYet"));
        assert!(verdict(&own, "api", 2031).contains("Expired"));
        assert!(verdict(&authority(), "api", 2025).starts_with("Err"));
    }
}
