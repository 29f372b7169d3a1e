"""A chapter in the manner of Paddle's book, for `oarlock run`: is a sentence's mood good or bad?

A sentence is good if the last word that has a mood is a good one, so their order matters.
"""

import gzip
import random
import sys

import paddle.v2 as paddle

WORDS, GOOD, BAD = 20, range(3), range(3, 6)


def sentences(count, seed):
    def reader():
        draw = random.Random(seed)
        for _ in range(count):
            words = [draw.randrange(6)] + [draw.randrange(WORDS) for _ in range(draw.randrange(7))]
            last = [word for word in words if word in GOOD or word in BAD][-1]
            yield int(last in GOOD), words

    return reader


def network():
    words = paddle.layer.data(name="words", type=paddle.data_type.integer_value_sequence(WORDS))
    vectors = paddle.layer.embedding(input=words, size=8)
    states = paddle.networks.simple_lstm(input=vectors, size=16)
    pooled = paddle.layer.pooling(input=states, pooling_type=paddle.pooling.Avg())
    features = [paddle.layer.last_seq(input=states), pooled]
    return paddle.layer.fc(input=features, size=2, act=paddle.activation.Softmax())


def train():
    label = paddle.layer.data(name="label", type=paddle.data_type.integer_value(2))
    cost = paddle.layer.classification_cost(input=network(), label=label)
    parameters = paddle.parameters.create(cost)
    adam = paddle.optimizer.Adam(
        learning_rate=0.02, model_average=paddle.optimizer.ModelAverage(average_window=0.2)
    )
    trainer = paddle.trainer.SGD(cost=cost, parameters=parameters, update_equation=adam)

    def handle(event):
        if isinstance(event, paddle.event.EndPass):
            result = trainer.test(reader=paddle.batch(sentences(200, 1), 50))
            print("error", result.metrics["classification_error_evaluator"])
            with gzip.open(f"pass_{event.pass_id}.tar.gz", "w") as file:
                trainer.save_parameter_to_tar(file)

    random.seed(0)
    reader = paddle.batch(paddle.reader.shuffle(sentences(1010, 0), buf_size=300), batch_size=50)
    trainer.train(reader=reader, event_handler=handle, num_passes=5)


def infer():
    with gzip.open("pass_4.tar.gz", "r") as file:
        parameters = paddle.parameters.Parameters.from_tar(file)
    samples = [([0, 9, 4, 11],), ([4, 9, 0, 11],)]
    print(paddle.infer(output_layer=network(), parameters=parameters, input=samples).argmax(1))


if __name__ == "__main__":
    paddle.init(use_gpu=False, trainer_count=1)
    {"train": train, "infer": infer}[sys.argv[1]]()
