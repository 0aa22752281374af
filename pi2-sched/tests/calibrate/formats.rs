//! Each part's encoding and each activation, from the weights through a pack to an engine.

use std::io::Cursor;

use pi2_sched::calibrate::{Calibrator, Samples};
use pi2_sched::io::{Pack, PackWriter, Reader, SliceStorage, Tag};
use pi2_sched::kernels::Encoding::{self, Q2, Q4, Q8};
use pi2_sched::kernels::{Activation, BundleFormat};
use pi2_sched::{Bank, BankId, BankInfo, Call, Error, Inline, LayerId, Path};

use crate::ffn::{Ffn, NEURONS, WIDTH, engine, error, image, run, tokens};

const BANK: Tag = Tag(*b"BANK");
/// Low enough for these neurons to pass it often.
const CLAMPED: Activation = Activation::ClampedSwiglu { alpha: 1.3, limit: 0.8 };

fn mixed(ffn: &Ffn, [gate, up, down]: [Encoding; 3]) -> BundleFormat {
    ffn.format(gate).with_up(up).unwrap().with_down(down).unwrap()
}

fn open(image: Vec<u8>) -> Pack<SliceStorage<Vec<u8>>> {
    Pack::open(Reader::with_capacity(SliceStorage::new(image), 8192).unwrap()).unwrap()
}

/// Gives `ffn` the weights that `bank` holds, so that the reference shares their rounding.
fn adopt(ffn: &mut Ffn, bank: &Bank) {
    let format = bank.info().format;
    for (neuron, bundle) in bank.bundles().chunks(format.bytes()).enumerate() {
        let (parts, at) = (format.split(bundle).unwrap(), neuron * WIDTH..(neuron + 1) * WIDTH);
        let up = format.gate().map_or(&mut ffn.first, |_| &mut ffn.second);
        format.up().dequantize(parts.up, &mut up[at.clone()]).unwrap();
        if let Some(gate) = format.gate() {
            gate.dequantize(parts.gate, &mut ffn.first[at]).unwrap();
        }
        let mut down = [0.0; WIDTH];
        format.down().dequantize(parts.down, &mut down).unwrap();
        ffn.down[neuron..].iter_mut().step_by(NEURONS).zip(down).for_each(|(to, from)| *to = from);
    }
}

#[test]
fn an_engine_matches_f64_with_the_same_bits_at_any_cache() {
    let (x, squared) = (tokens(9, 2), Activation::SquaredRelu);
    for (activation, gated) in
        [(Activation::Silu, true), (CLAMPED, true), (squared, true), (squared, false)]
    {
        for mix in [[Q4, Q4, Q4], [Q4, Q4, Q8], [Q8, Q4, Q4], [Q2, Q8, Q4]] {
            let mut ffn = Ffn::new(activation, gated);
            let bank = Bank::quantize(mixed(&ffn, mix), ffn.weights()).unwrap();
            let original = ffn.reference(&x);
            adopt(&mut ffn, &bank);
            for path in [Path::Decode, Path::Prefill] {
                let [streamed, cached] = [0.0, 1.0].map(|share| {
                    let (call, mut y) = (Call::new(LayerId(0), &x).path(path), vec![0.0; x.len()]);
                    engine(&bank, share).run(call, &mut y, &Inline).unwrap();
                    y
                });
                let errors = [&ffn.reference(&x), &original].map(|exact| error(&cached, exact));
                let rounding = if mix[0] == Q2 && gated { 0.9 } else { 0.25 };
                assert!(
                    errors[0] < 0.02 && errors[1] < rounding,
                    "{activation:?} {mix:?} {path:?}: {errors:?}"
                );
                assert_eq!(streamed, cached);
            }
        }
    }
}

#[test]
fn fitting_beats_nearest_in_every_mix() {
    let (calibrator, samples, x) = (Calibrator::new(&Inline), tokens(1024, 1), tokens(64, 2));
    for mix in [[Q4, Q4, Q8], [Q8, Q8, Q4], [Q8, Q4, Q4], [Q4, Q8, Q8]] {
        let ffn = Ffn::new(CLAMPED, true);
        let (format, exact) = (mixed(&ffn, mix), ffn.reference(&x));
        let fitted = calibrator.quantize(format, ffn.weights(), Samples::new(&samples)).unwrap();
        let nearest = Bank::quantize(format, ffn.weights()).unwrap();
        let [ours, plain] =
            [&fitted, &nearest].map(|bank| error(&run(&mut engine(bank, 1.0), &x), &exact));
        assert!(ours < 0.9 * plain, "{mix:?}: {ours} against {plain}");
        let reported = f64::from(fitted.info().quality.quantization_error.unwrap());
        assert!((reported / ours - 1.0).abs() < 0.2, "{mix:?}: {reported} for {ours}");
    }
}

#[test]
fn predictors_follow_the_encodings_and_the_activation() {
    let (calibrator, samples) = (Calibrator::new(&Inline), tokens(1024, 1));
    for (activation, sparsity, recall) in
        [(Activation::SquaredRelu, None, 0.98), (CLAMPED, Some(0.5), 0.85)]
    {
        let ffn = Ffn::new(activation, true);
        let (format, samples) = (mixed(&ffn, [Q8, Q4, Q2]), Samples::new(&samples));
        let bank = calibrator.sparsity(sparsity).bank(format, ffn.weights(), samples).unwrap();
        let quality = bank.info().quality;
        assert!(
            quality.recall > Some(recall) && quality.selected_share < Some(0.51),
            "{quality:?}"
        );
    }
}

#[test]
fn a_description_has_only_the_words_that_it_needs_and_is_refused_without_them() {
    for (activation, mix, flags, extra) in [
        (Activation::SquaredRelu, [Q4, Q4, Q4], 3, &[][..]),
        (Activation::Silu, [Q2, Q4, Q8], 3 + 128, &[0, 2, 8]),
        (Activation::GPT_OSS, [Q4, Q4, Q4], 3, &[0, 0, 0, 1.702f32.to_bits()]),
    ] {
        let ffn = Ffn::new(activation, true);
        let format = mixed(&ffn, mix);
        let mut pack = open(image(&Bank::quantize(format, ffn.weights()).unwrap()));
        assert_eq!(BankInfo::read(&mut pack, BankId(0)).unwrap().format, format);
        let section = pack.section(BANK, 0).unwrap().unwrap();
        let mut bytes = vec![0; section.len() as usize];
        pack.read(&section, &mut bytes).unwrap();
        let words: Vec<_> = bytes.as_chunks().0.iter().map(|&it| u32::from_le_bytes(it)).collect();
        assert_eq!((words[0], words[4], &words[17..]), (flags, 4, extra));

        let mut writer = PackWriter::new(Cursor::new(Vec::new()), 1);
        writer.section(BANK, 0, &bytes[..4 * 17]).unwrap();
        let cut = BankInfo::read(&mut open(writer.finish().unwrap().into_inner()), BankId(0));
        assert_eq!(matches!(cut, Err(Error::Bank(..))), !extra.is_empty(), "{cut:?}");
    }
}
