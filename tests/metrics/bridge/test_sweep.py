"""Every class of torchmetrics either works, or is refused, or cannot run here."""

import warnings

import pytest
import torch
from torchmetrics import classification, image, regression, segmentation, text
from torchmetrics.aggregation import MeanMetric

from instep.distributed import launch, local, world
from instep.metrics import from_torchmetrics

from torchmetrics_cases import CLASSES, Draw, all_classes, assert_same, batches_of, case, pairs, plain_result

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def in_domains(**names):
    return [f"{domain}.{name}" for domain, each in names.items() for name in each.split()]


BASES = in_domains(
    aggregation="BaseAggregator", metric="Metric", retrieval="RetrievalMetric", wrappers="WrapperMetric"
)
NEED_A_DOWNLOAD_OR_TORCHVISION = in_domains(
    audio="DeepNoiseSuppressionMeanOpinionScore NonIntrusiveSpeechQualityAssessment",
    detection="""CompleteIntersectionOverUnion DistanceIntersectionOverUnion GeneralizedIntersectionOverUnion
        IntersectionOverUnion MeanAveragePrecision""",
    image="""ARNIQA DeepImageStructureAndTextureSimilarity LearnedPerceptualImagePatchSimilarity
        PerceptualPathLength""",
    multimodal="CLIPImageQualityAssessment CLIPScore",
    text="BERTScore InfoLM",
    video="VideoMultiMethodAssessmentFusion",
)
NEED_TORCHAUDIO_OR_TRITON = in_domains(
    audio="SpeechReverberationModulationEnergyRatio", clustering="ClusterAccuracy"
)
REFUSED = in_domains(
    aggregation="RunningMean RunningSum", wrappers="BootStrapper MetricTracker MinMaxMetric Running"
)
TASKS = ("", "Binary", "Multiclass", "Multilabel")
FOR_EACH_TASK = """Accuracy AUROC AveragePrecision ConfusionMatrix EER F1Score FBetaScore HammingDistance
    JaccardIndex LogAUC MatthewsCorrCoef NegativePredictiveValue Precision PrecisionAtFixedRecall
    PrecisionRecallCurve Recall RecallAtFixedPrecision ROC SensitivityAtSpecificity Specificity
    SpecificityAtSensitivity StatScores"""
WORK = [f"classification.{task}{name}" for name in FOR_EACH_TASK.split() for task in TASKS] + in_domains(
    aggregation="CatMetric MaxMetric MeanMetric MinMetric SumMetric",
    audio="""ComplexScaleInvariantSignalNoiseRatio PermutationInvariantTraining
        ScaleInvariantSignalDistortionRatio ScaleInvariantSignalNoiseRatio SignalDistortionRatio
        SignalNoiseRatio SourceAggregatedSignalDistortionRatio PerceptualEvaluationSpeechQuality
        ShortTimeObjectiveIntelligibility""",
    classification="""BinaryCalibrationError BinaryCohenKappa BinaryFairness BinaryGroupStatRates
        BinaryHingeLoss CalibrationError CohenKappa ExactMatch HingeLoss MulticlassCalibrationError
        MulticlassCohenKappa MulticlassExactMatch MulticlassHingeLoss MultilabelCoverageError
        MultilabelExactMatch MultilabelRankingAveragePrecision MultilabelRankingLoss""",
    clustering="""AdjustedMutualInfoScore AdjustedRandScore CalinskiHarabaszScore CompletenessScore
        DaviesBouldinScore DunnIndex FowlkesMallowsIndex HomogeneityScore MutualInfoScore
        NormalizedMutualInfoScore RandScore VMeasureScore""",
    detection="ModifiedPanopticQuality PanopticQuality",
    image="""ErrorRelativeGlobalDimensionlessSynthesis FrechetInceptionDistance InceptionScore
        KernelInceptionDistance MemorizationInformedFrechetInceptionDistance
        MultiScaleStructuralSimilarityIndexMeasure PeakSignalNoiseRatio PeakSignalNoiseRatioWithBlockedEffect
        QualityWithNoReference RelativeAverageSpectralError RootMeanSquaredErrorUsingSlidingWindow
        SpatialCorrelationCoefficient SpatialDistortionIndex SpectralAngleMapper SpectralDistortionIndex
        StructuralSimilarityIndexMeasure TotalVariation UniversalImageQualityIndex
        VisualInformationFidelity""",
    metric="CompositionalMetric",
    multimodal="LipVertexError",
    nominal="CramersV FleissKappa PearsonsContingencyCoefficient TheilsU TschuprowsT",
    regression="""ConcordanceCorrCoef ContinuousRankedProbabilityScore CosineSimilarity CriticalSuccessIndex
        ExplainedVariance JensenShannonDivergence KendallRankCorrCoef KLDivergence LogCoshError
        MeanAbsoluteError MeanAbsolutePercentageError MeanSquaredError MeanSquaredLogError MinkowskiDistance
        NormalizedRootMeanSquaredError PearsonCorrCoef R2Score RelativeSquaredError SpearmanCorrCoef
        SymmetricMeanAbsolutePercentageError TweedieDevianceScore WeightedMeanAbsolutePercentageError""",
    retrieval="""RetrievalAUROC RetrievalFallOut RetrievalHitRate RetrievalMAP RetrievalMRR
        RetrievalNormalizedDCG RetrievalPrecision RetrievalPrecisionRecallCurve RetrievalRecall
        RetrievalRecallAtFixedPrecision RetrievalRPrecision""",
    segmentation="DiceScore GeneralizedDiceScore HausdorffDistance MeanIoU",
    shape="ProcrustesDisparity",
    text="""BLEUScore CharErrorRate CHRFScore EditDistance ExtendedEditDistance MatchErrorRate Perplexity
        ROUGEScore SacreBLEUScore SQuAD TranslationEditRate WordErrorRate WordInfoLost WordInfoPreserved""",
    wrappers="""BinaryTargetTransformer ClasswiseWrapper LambdaInputTransformer MetricInputTransformer
        MultioutputWrapper MultitaskWrapper""",
)


def per_position(draw):
    return draw.ints(CLASSES, 2), draw.ints(CLASSES, 2)


# Arguments that give a class other kinds of states.
VARIANTS = {
    "binned": (lambda: classification.MulticlassAUROC(CLASSES, thresholds=9), Draw.multiclass),
    "samplewise": (
        lambda: classification.MulticlassF1Score(CLASSES, multidim_average="samplewise"),
        per_position,
    ),
    "a state that update overwrites": (
        lambda: classification.MulticlassExactMatch(CLASSES, multidim_average="samplewise"),
        per_position,
    ),
    "states that update widens": (lambda: regression.R2Score(multioutput="raw_values"), pairs(3)),
    "states that update adds": (lambda: segmentation.MeanIoU(per_class=True), Draw.masks),
    "Pearson of three outputs": (lambda: regression.PearsonCorrCoef(3), pairs(3)),
    "NRMSE by std": (lambda: regression.NormalizedRootMeanSquaredError("std"), Draw.pair),
    "PSNR by image": (lambda: image.PeakSignalNoiseRatio((0.0, 1.0), dim=(1, 2, 3)), Draw.images),
    "SSIM's images": (lambda: image.StructuralSimilarityIndexMeasure(return_full_image=True), Draw.images),
    "scores by sentence": (
        lambda: text.TranslationEditRate(return_sentence_level_score=True),
        Draw.translations,
    ),
    "NaN that update replaces": (
        lambda: MeanMetric(nan_strategy=2.0),
        lambda draw: ((draw.floats() - 0.3).log(), draw.floats()),
    ),
}

# With these batches their result depends on the order: by ties, by a shuffle, or as a value for each sample.
NEED_ORDER = [
    *in_domains(
        aggregation="CatMetric",
        image="InceptionScore KernelInceptionDistance",
        retrieval="RetrievalMAP RetrievalMRR RetrievalPrecisionRecallCurve RetrievalRPrecision",
    ),
    *("samplewise", "a state that update overwrites", "SSIM's images", "scores by sentence"),
]

# For each world, the rank of each batch. The first deals as eval_loader does, and the second skips two ranks.
IN_TURN = {2: (0, 1, 0, 1, 0), 5: (0, 2, 3, 0, 2)}
OUT_OF_TURN = {3: (2, 0, 0, 0, 2)}


def check(build, draw, needs_order):
    metric = build()
    alone = from_torchmetrics(metric, group=local())
    for batch in batches_of(draw):
        alone.update(batch)
    result = alone.compute()
    torch.testing.assert_close(result, plain_result(build(), batches_of(draw)), equal_nan=True)

    def job(holders):
        bridged = from_torchmetrics(metric)
        for batch, holder in zip(batches_of(draw), holders, strict=True):
            if holder == world().rank:
                bridged.update(batch)
        return bridged.compute()

    for size, holders in (IN_TURN | OUT_OF_TURN).items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            by_rank = launch(job, holders, backend="threads", nprocs=size)
        has_said_so = any("depends on the order of its batches" in str(each.message) for each in caught)
        assert needs_order or not has_said_so
        assert_same(by_rank, [by_rank[0] if needs_order and size in OUT_OF_TURN else result] * size)


def test_each_class_is_in_one_list():
    assert sorted(
        BASES + NEED_A_DOWNLOAD_OR_TORCHVISION + NEED_TORCHAUDIO_OR_TRITON + REFUSED + WORK
    ) == sorted(all_classes())


def test_at_least_170_work():
    """Without the classes that only pick another."""
    assert sum("__new__" not in vars(all_classes()[name]) for name in WORK) >= 170


@pytest.mark.slow
@pytest.mark.parametrize("name", WORK)
def test_works(name):
    check(*case(name), name in NEED_ORDER)


@pytest.mark.parametrize("name", VARIANTS)
def test_works_with_other_states(name):
    check(*VARIANTS[name], name in NEED_ORDER)


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused_by_name(name):
    build, _ = case(name)
    with pytest.raises(TypeError, match=f"cannot merge {name.partition('.')[2]}: "):
        from_torchmetrics(build())
