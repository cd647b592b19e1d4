from nawah_lib.pretrain.fused import VocabularySampler as VocabularySampler
