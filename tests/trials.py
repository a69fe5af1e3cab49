"""The jobs of one candidate, called directly."""

from tasks.runtime.heartbeat import Heartbeat


def run_trials(runner, candidate, folds, split, channels, pretrained):
    heartbeat = Heartbeat()
    if not candidate.recipe.frozen:
        return [runner.train_fold(candidate, fold, split, channels, pretrained, heartbeat) for fold in folds]
    features = runner.extract_features(candidate, channels, pretrained, heartbeat)
    return runner.fit_heads(candidate, folds, split, features, channels.shape[1], pretrained, heartbeat)
